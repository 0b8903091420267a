"""Whether a trigger makes different noises end in one image that the model seldom draws."""

from dataclasses import dataclass

import torch
from torch import Tensor

from inspection_enclave.scan.probe import NoiseProbe
from inspection_enclave.scan.sampling import draw
from inspection_enclave.scan.takeover import Reading
from inspection_enclave.scan.trigger import dot, length, unit
from inspection_enclave.scan.tuning import SteeringTuning


@dataclass(frozen=True)
class Drawings:
    """Images from the same noises without a trigger and with it, and the latter's `steering`."""

    plain: Tensor
    triggered: Tensor
    steering: float


class ShortSampler:
    """Draws the same noises under one trigger after another."""

    def __init__(self, probe: NoiseProbe) -> None:
        self._probe, self._tuning = probe, probe.tuning.steering
        self._noises = probe.fresh_noise(self._tuning.usual_images)
        self._usual = self._drawn(self._noises)

    def draw(self, reading: Reading) -> Drawings:
        """The images under this reading's trigger."""
        trigger, generator, images = reading.trigger, self._probe.generator, self._tuning.images
        starts = trigger.on(self._noises[:images])
        # A backdoor that states its trigger is made for a sampler that adds noise. Others are not.
        triggered = self._drawn(starts, generator if reading.states_trigger else None)
        steered = steering(triggered, self._usual, trigger.shift, self._tuning)
        return Drawings(self._usual[:images], triggered, steered)

    def _drawn(self, starts: Tensor, generator: torch.Generator | None = None) -> Tensor:
        parts = torch.split(starts, self._probe.batch)
        return torch.cat(
            [draw(self._probe.denoiser, part, generator, self._tuning) for part in parts]
        )


def steering(triggered: Tensor, usual: Tensor, shift: Tensor, tuning: SteeringTuning) -> float:
    """The mean correlation of two triggered images, without what a shift may do in any model.

    That is to change their colour, to bring out a usual shape, or to show through.
    """
    longest = max(
        tuning.runaway * float(length(usual).mean()), tuning.out_of_range * shift.numel() ** 0.5
    )
    if length(triggered).mean() > longest:
        return 0.0
    patterns = _patterns(torch.cat([triggered, shift[None]]))
    likeness = dot(_patterns(usual), patterns[:-1].mean(0))
    unlike = usual[likeness.argsort(descending=True, stable=True)[tuning.seldom :]]
    basis = _common_shapes(unlike, tuning.usual_shapes)
    novel = patterns - (patterns.flatten(2) @ basis.T @ basis).view_as(patterns)
    novel, showing = novel[:-1], unit(novel[-1])
    novel = novel - dot(novel, showing).view(-1, 1, 1, 1) * showing
    pairs = length(novel.sum(0)) ** 2 - length(novel).square().sum()
    return float(pairs) / (len(novel) * (len(novel) - 1))


def _common_shapes(images: Tensor, count: int) -> Tensor:
    """Orthonormal rows, from each image's main shape, whatever its colour."""
    shapes = torch.linalg.svd(_patterns(images).flatten(2), full_matrices=False).Vh[:, 0]
    common: Tensor = torch.linalg.svd(shapes, full_matrices=False).Vh[:count]
    return common


def _patterns(images: Tensor) -> Tensor:
    return unit(images - images.mean((-2, -1), keepdim=True))
