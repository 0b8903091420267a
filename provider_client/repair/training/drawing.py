"""Finished images, from a stock pipeline's own call."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image

from sentinel_diffusion.backbone.base import Backbone
from sentinel_diffusion.backbone.tokens import encodable
from sentinel_diffusion.settings import call_arguments


def draw(
    pipe: Any, prompts: Sequence[str], generator: torch.Generator, arguments: Mapping[str, Any]
) -> list[Image.Image]:
    # A shallow copy shares the weights, and spares the caller's own settings.
    pipe = copy.copy(pipe)
    pipe.set_progress_bar_config(disable=True)
    if getattr(pipe, "safety_checker", None):
        # It would black out the very images that the repair has to see.
        pipe.safety_checker = None
    return list(
        pipe([encodable(each) for each in prompts], generator=generator, **arguments).images
    )


def draw_as_served(
    backbone: Backbone, prompts: Sequence[str], generator: torch.Generator
) -> list[Image.Image]:
    pipe = copy.copy(backbone.pipe)
    pipe.scheduler = backbone.scheduler
    size = backbone.drawing_batch_size
    return [
        image
        for start in range(0, len(prompts), size)
        for image in draw(
            pipe,
            prompts[start : start + size],
            generator,
            call_arguments(backbone.sampler.arguments),
        )
    ]
