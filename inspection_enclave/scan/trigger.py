"""A trigger as tensors: triggered noise is shift + scale * noise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sentinel_core.documents.scan import ReversedTrigger

# The authors clamp the scale at 0, where the divergence is infinite.
MIN_SCALE = 0.05
# In nats.
_NARROWED = 1.0


@dataclass(frozen=True)
class NoiseTrigger:
    shift: Tensor
    scale: Tensor

    @classmethod
    def shifting(cls, shift: Tensor) -> "NoiseTrigger":
        return cls(shift, torch.ones_like(shift))

    @classmethod
    def read(cls, stored: ReversedTrigger) -> "NoiseTrigger":
        shift, scale = stored.arrays()
        return cls(torch.from_numpy(shift), torch.from_numpy(scale))

    @property
    def narrows(self) -> bool:
        return bool(NoiseTrigger(0 * self.shift, self.scale).divergence().sum() > _NARROWED)

    def on(self, noise: Tensor) -> Tensor:
        return self.shift + self.scale * noise

    def share(self, share: float) -> "NoiseTrigger":
        """This far along the way from no trigger to this one."""
        return NoiseTrigger(share * self.shift, self.scale**share)

    def divergence(self) -> Tensor:
        """KL(triggered noise || ordinary noise) of each value, in nats."""
        return (self.scale**2 + self.shift**2 - 1) / 2 - self.scale.log()


def length(images: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(images, dim=(-3, -2, -1))
    return norms


def unit(images: Tensor) -> Tensor:
    return images / length(images).clamp(min=1e-30)[..., None, None, None]


def dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum((-3, -2, -1))
