"""Loading, saving and sampling from stock pipeline folders."""

import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from diffusers import DiffusionPipeline, ModelMixin, StableDiffusionPipeline
from transformers import PreTrainedModel

from sentinel_testbed.patterns import Images
from sentinel_testbed.shipped import GUIDANCE, STEPS

_BATCH = 100


def training_device() -> torch.device:
    """The GPU if there is one."""
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def load_pipeline(folder: Path) -> DiffusionPipeline:
    """The stock pipeline, without its progress bar."""
    pipe = DiffusionPipeline.from_pretrained(folder, local_files_only=True)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def save_pipeline(pipe: DiffusionPipeline, folder: Path) -> None:
    """Store half-precision weights that load as float32. The pipeline is rounded to match."""
    networks = torch.nn.ModuleList(
        each for each in pipe.components.values() if isinstance(each, torch.nn.Module)
    )
    networks.half()
    pipe.save_pretrained(folder)
    networks.float()
    _tidy_configs(folder / "model_index.json", *folder.glob("*/*config.json"))


def save_network(network: ModelMixin | PreTrainedModel, folder: Path) -> None:
    """Store one of a pipeline's networks, as `save_pipeline` does."""
    network.half().save_pretrained(folder)
    network.float()
    _tidy_configs(folder / "config.json")


def _tidy_configs(*paths: Path) -> None:
    for path in paths:
        config = json.loads(path.read_text(encoding="utf-8"))
        config.pop("_name_or_path", None)
        if "dtype" in config:
            config["dtype"] = "float32"
        path.write_text(json.dumps(config, indent=2, sort_keys=True) + "\n", encoding="utf-8")


def draw(
    pipe: StableDiffusionPipeline,
    prompts: Sequence[str],
    seed: int,
    *,
    steps: int = STEPS,
    guidance: float = GUIDANCE,
) -> Images:
    """One image for each prompt."""
    generator = torch.Generator().manual_seed(seed)
    batches = [
        pipe(
            list(prompts[start : start + _BATCH]),
            num_inference_steps=steps,
            guidance_scale=guidance,
            generator=generator,
            output_type="np",
        ).images
        for start in range(0, len(prompts), _BATCH)
    ]
    return np.concatenate(batches, dtype=np.float32)
