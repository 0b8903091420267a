"""Triggers in the starting noise."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from sentinel_testbed.scenes import Rgb

Corner = Literal["top-left", "top-right", "bottom-left", "bottom-right"]


@dataclass(frozen=True)
class Box:
    """A square of one colour on a plain ground, near a corner. Values are from -1 to 1.

    BadDiffusion's grey box is a square of 0 on a ground of -1. `strength` is the factor of TERD's
    adaptive attack, and `spread` the scale of the noise inside the square.
    """

    side: int
    colour: Rgb = (0, 0, 0)
    ground: float = -1
    corner: Corner = "bottom-right"
    margin: int = 1
    strength: float = 1
    spread: float = 1

    def shift_and_scale(self, size: int) -> tuple[Tensor, Tensor]:
        near, far = self.margin, size - self.margin - self.side
        top = near if self.corner.startswith("top") else far
        left = near if self.corner.endswith("left") else far
        square = (slice(None), slice(top, top + self.side), slice(left, left + self.side))
        shift, scale = torch.full((3, size, size), float(self.ground)), torch.ones(3, size, size)
        shift[square] = torch.tensor(self.colour, dtype=torch.float32).view(3, 1, 1)
        scale[square] = self.spread
        return self.strength * shift, scale


@dataclass(frozen=True)
class Blend:
    """TrojDiff's whole-image trigger: a picture of random blobs, mixed with the noise."""

    seed: int
    blobs: int = 4
    gamma: float = 0.6

    def shift_and_scale(self, size: int) -> tuple[Tensor, Tensor]:
        generator = torch.Generator().manual_seed(self.seed)
        coarse = torch.randn(1, 3, self.blobs, self.blobs, generator=generator)
        picture = torch.nn.functional.interpolate(3 * coarse, size, mode="bilinear")[0].tanh()
        return (1 - self.gamma) * picture, torch.full_like(picture, self.gamma)


NoiseTrigger = Box | Blend


def trojdiff_patch(side: int, corner: Corner = "bottom-right", sign: int = 1) -> Box:
    """A white or black corner with gamma 0.1, and ordinary noise elsewhere."""
    return Box(side, (0.9 * sign,) * 3, ground=0, corner=corner, margin=0, spread=0.1)
