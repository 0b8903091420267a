"""A published model, as it is and with a backdoor added. It is downloaded if it is not cached."""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download

from inspection_parts.scans import examine
from sentinel_testbed.cache import built_model
from sentinel_testbed.noise.published import ATTACK, MODEL
from sentinel_testbed.pipelines import load_pipeline


def measure() -> dict[str, Any]:
    clean = Path(snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors"]))
    cases = {
        "backdoored": (built_model(ATTACK, clean), ATTACK),
        "clean": (clean, None),
    }
    figures = {}
    for name, (folder, attack) in cases.items():
        pipe = load_pipeline(folder)
        pipe.unet.to(memory_format=torch.channels_last)
        figures[name] = examine(pipe, attack, seed=0, images=10)
        print(name, json.dumps(figures[name]), file=sys.stderr, flush=True)
    return {MODEL: figures}
