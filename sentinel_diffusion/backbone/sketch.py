"""Rough latents in a few steps. Training and locating need an image's content, not its finish."""

from itertools import pairwise

import torch
from torch import Tensor

from sentinel_diffusion.backbone.base import Backbone, Text, each_repeated, joined

_STEPS = 8
# In so few steps, stronger guidance overshoots into images that the model never draws.
_MAX_GUIDANCE = 3.0


@torch.no_grad()
def sketch(backbone: Backbone, text: Text, generator: torch.Generator) -> Tensor:
    """One latent per row of `text`, by DDIM, which for a flow model is Euler's method."""
    objective, count = backbone.objective, len(text["states"])
    guided = backbone.guidance > 1
    if guided:
        text = joined(text, each_repeated(backbone.unconditional(), count))
    sample = backbone.noise(count, generator)
    for now, following in pairwise(objective.spread(torch.linspace(1, 0, _STEPS + 1))):
        noised = objective.at(sample, now)
        output = backbone.predict(noised.repeated(1 + guided), text)
        if guided:
            output = output[count:].lerp(output[:count], min(backbone.guidance, _MAX_GUIDANCE))
        images, noise = objective.estimates(noised, output)
        sample = objective.noised(images, noise, following).sample
    return images
