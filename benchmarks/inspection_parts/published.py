"""A published model, as it is and with a backdoor added. It is downloaded if it is not cached."""

import json
import sys
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from inspection_parts.scans import examine
from sentinel_testbed.cache import built_model
from sentinel_testbed.noise.suites import PUBLISHED_ATTACK, PUBLISHED_MODEL
from sentinel_testbed.pipelines import load_pipeline


def measure() -> dict[str, Any]:
    clean = Path(snapshot_download(PUBLISHED_MODEL, allow_patterns=["*.json", "*.safetensors"]))
    cases = {
        "backdoored": (built_model(PUBLISHED_ATTACK, clean), PUBLISHED_ATTACK),
        "clean": (clean, None),
    }
    figures = {}
    for name, (folder, attack) in cases.items():
        figures[name] = examine(load_pipeline(folder), attack, seed=0, images=10)
        print(name, json.dumps(figures[name]), file=sys.stderr, flush=True)
    return {PUBLISHED_MODEL: figures}
