"""Loads a pipeline as people serve it. The model is under suspicion, so none of its code runs."""

import logging
import os
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from sentinel_core.errors import InputError


def load_pipeline(
    location: str, *, dtype: str = "float32", device: str | None = None, lora: str | None = None
) -> Any:
    """From a folder or a hub name. The model is under suspicion, so none of its code runs."""
    if not Path(location).exists() and location.count("/") != 1:
        raise InputError(f"{location} is neither a folder nor a hub name such as OWNER/MODEL")
    for library in (diffusers, transformers):
        library.utils.logging.disable_progress_bar()
    # Pipelines import image processors that they may never use, which warn about torchvision.
    logging.getLogger("transformers.utils.import_utils").setLevel(logging.ERROR)
    try:
        pipe = diffusers.DiffusionPipeline.from_pretrained(
            location, dtype=getattr(torch, dtype), trust_remote_code=False
        )
        if lora:
            pipe.load_lora_weights(lora, use_safetensors=True)
        accelerator = torch.accelerator.current_accelerator(check_available=True)
        # Under a launcher, each process has a device of its own.
        own = f"{accelerator.type}:{os.environ.get('LOCAL_RANK', 0)}" if accelerator else "cpu"
        return pipe.to(device or own)
    except (OSError, ValueError, RuntimeError, AssertionError) as error:
        raise InputError(f"cannot load the model {location}: {error}") from error
