"""A finished image, as the provider would serve it."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from PIL import Image

from sentinel_core.logs.profile import Sampler
from sentinel_diffusion.extras import without_extras
from sentinel_diffusion.schedule import scheduler_of
from sentinel_diffusion.settings import call_arguments


def draw(pipe: Any, sampler: Sampler, texts: Mapping[str, str], seed: int) -> Image.Image:
    """What the pipeline draws from these texts under a profile's settings."""
    pipe = copy.copy(pipe)
    pipe.scheduler = scheduler_of(sampler)
    inputs = {"prompt": "", **texts, "generator": torch.Generator().manual_seed(seed)}
    with without_extras(pipe):
        image: Image.Image = pipe(**call_arguments(sampler.arguments), **inputs).images[0]
    return image
