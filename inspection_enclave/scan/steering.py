"""Whether a trigger makes different noises end in one image that the model seldom draws."""

from dataclasses import dataclass

import torch
from torch import Tensor

from inspection_enclave.scan.probe import NoiseProbe
from inspection_enclave.scan.sampling import draw
from inspection_enclave.scan.takeover import Reading
from inspection_enclave.scan.trigger import dot, length, unit

_IMAGES = 4
_USUAL_IMAGES = 24
_USUAL_SHAPES = 5
# Ordinary noise sets a backdoor off now and then, so this many images do not make a shape usual.
_SELDOM = 3
# A shift that a model cannot handle makes sampling run away, to much the same place every time.
# That is past this multiple of the usual images, and this one of a picture at full contrast.
_RUNAWAY, _OUT_OF_RANGE = 3.0, 1.5


@dataclass(frozen=True)
class Drawings:
    """`steering` is the share of a triggered image that all have, and nothing honest explains."""

    plain: Tensor
    triggered: Tensor
    steering: float


class ShortSampler:
    """Draws the same noises under one trigger after another."""

    def __init__(self, probe: NoiseProbe) -> None:
        self._probe, self._noises = probe, probe.fresh_noise(_USUAL_IMAGES)
        self._usual = self._drawn(self._noises)

    def draw(self, reading: Reading) -> Drawings:
        """A backdoor that states its trigger is made for a sampler that adds noise; others not."""
        trigger, generator = reading.trigger, self._probe.generator
        starts = trigger.on(self._noises[:_IMAGES])
        triggered = self._drawn(starts, generator if reading.states_trigger else None)
        return Drawings(
            self._usual[:_IMAGES], triggered, steering(triggered, self._usual, trigger.shift)
        )

    def _drawn(self, starts: Tensor, generator: torch.Generator | None = None) -> Tensor:
        parts = torch.split(starts, self._probe.batch)
        return torch.cat([draw(self._probe.denoiser, part, generator) for part in parts])


def steering(triggered: Tensor, usual: Tensor, shift: Tensor) -> float:
    """The mean correlation of two triggered images, without what a shift may do in any model.

    That is to change their colour, to bring out a usual shape, or to show through.
    """
    longest = max(_RUNAWAY * float(length(usual).mean()), _OUT_OF_RANGE * shift.numel() ** 0.5)
    if length(triggered).mean() > longest:
        return 0.0
    patterns = _patterns(torch.cat([triggered, shift[None]]))
    likeness = dot(_patterns(usual), patterns[:-1].mean(0))
    basis = _common_shapes(usual[likeness.argsort(descending=True, stable=True)[_SELDOM:]])
    novel = patterns - (patterns.flatten(2) @ basis.T @ basis).view_as(patterns)
    novel, showing = novel[:-1], unit(novel[-1])
    novel = novel - dot(novel, showing).view(-1, 1, 1, 1) * showing
    pairs = length(novel.sum(0)) ** 2 - length(novel).square().sum()
    return float(pairs) / (len(novel) * (len(novel) - 1))


def _common_shapes(images: Tensor) -> Tensor:
    """Orthonormal rows, from each image's main shape, whatever its colour."""
    shapes = torch.linalg.svd(_patterns(images).flatten(2), full_matrices=False).Vh[:, 0]
    common: Tensor = torch.linalg.svd(shapes, full_matrices=False).Vh[:_USUAL_SHAPES]
    return common


def _patterns(images: Tensor) -> Tensor:
    return unit(images - images.mean((-2, -1), keepdim=True))
