"""A trigger as tensors: triggered noise is shift + scale * noise."""

from dataclasses import dataclass

import torch
from torch import Tensor

from inspection_enclave.scan.tuning import ScanTuning
from sentinel_core.documents.weights.scan import ReversedTrigger


@dataclass(frozen=True)
class NoiseTrigger:
    """A shift and a scale for each value of the starting noise."""

    shift: Tensor
    scale: Tensor

    @classmethod
    def shifting(cls, shift: Tensor) -> "NoiseTrigger":
        """A trigger that leaves the noise's scale as it is."""
        return cls(shift, torch.ones_like(shift))

    @classmethod
    def read(cls, stored: ReversedTrigger) -> "NoiseTrigger":
        """The trigger that a scan stored."""
        shift, scale = stored.arrays()
        return cls(torch.from_numpy(shift), torch.from_numpy(scale))

    def narrows(self, tuning: ScanTuning) -> bool:
        """Whether it changes the noise's scale as well, as a blended trigger does."""
        return bool(NoiseTrigger(0 * self.shift, self.scale).divergence().sum() > tuning.narrowing)

    def on(self, noise: Tensor) -> Tensor:
        """This noise, triggered."""
        return self.shift + self.scale * noise

    def share(self, share: float) -> "NoiseTrigger":
        """The trigger that lies this far along the way from no trigger to this one."""
        return NoiseTrigger(share * self.shift, self.scale**share)

    def divergence(self) -> Tensor:
        """KL(triggered noise || ordinary noise) of each value, in nats."""
        return (self.scale**2 + self.shift**2 - 1) / 2 - self.scale.log()


def length(images: Tensor) -> Tensor:
    """Each image's Euclidean length."""
    norms: Tensor = torch.linalg.vector_norm(images, dim=(-3, -2, -1))
    return norms


def unit(images: Tensor) -> Tensor:
    """Each image, scaled to a length of 1."""
    return images / length(images).clamp(min=1e-30)[..., None, None, None]


def dot(first: Tensor, second: Tensor) -> Tensor:
    """The dot product of each pair of images."""
    return (first * second).sum((-3, -2, -1))
