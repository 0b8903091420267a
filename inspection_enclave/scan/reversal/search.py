"""Estimation: finds the directions in which a shift of the noise moves the denoiser most.

TERD's loss is lowest at no trigger at all, and a reward for size has to push it away. Here the
size is fixed and the response is maximised, which draws a search into a trigger from afar.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from inspection_enclave.scan.probe import NoiseProbe
from inspection_enclave.scan.trigger import dot, length, unit

# About the least by which a trigger can be told from ordinary noise, in standard deviations.
SMALLEST_TRIGGER = 5.0
ROUNDS = 6

_STARTS = 16
_STEPS = 10
_SURVIVORS = 2
_FINAL_STEPS = 6
_FINAL_NOISES = 2
_SAME_DIRECTION = 0.9
# A trigger that is blended with the noise is far easier to find in noise as narrow as its own.
_NARROW_NOISE = 0.6

View = Callable[[Tensor], Tensor]


def candidates(probe: NoiseProbe) -> Iterator[list[Tensor]]:
    """For each round, the unit directions that no earlier one resembles."""
    root = math.sqrt(probe.size)
    small, large = 1.4 * SMALLEST_TRIGGER, max(0.3 * root, 2.4 * SMALLEST_TRIGGER)
    narrow = NoiseProbe(probe.denoiser, probe.generator, _NARROW_NOISE)
    rounds = (
        (probe, small, _detail),
        (probe, SMALLEST_TRIGGER, _whole),
        (probe, large, _detail),
        (probe, max(0.45 * root, 1.8 * SMALLEST_TRIGGER), _whole),
        (narrow, small, _whole),
        (narrow, large, _detail),
    )
    seen: list[Tensor] = []
    for pool, radius, view in rounds:
        rough = ascend(pool, _fields(pool), radius, view, steps=_STEPS, noises=1, stride=4)
        best = _distinct(_ranked(pool, rough, radius, view), [])[:_SURVIVORS]
        polished = ascend(
            pool, torch.stack(best), radius, view, steps=_FINAL_STEPS, noises=_FINAL_NOISES
        )
        new = _distinct(polished, seen)
        seen += new
        yield new


def grounds(probe: NoiseProbe) -> list[Tensor]:
    """Plain dark and light shifts, at about the full and the halved size of a picture.

    A real model takes more of such a shift for image than a backdoor states, so no ascent ends
    there. But a backdoor whose trigger has that ground answers with the rest of the trigger.
    """
    return [torch.full(probe.denoiser.shape, value) for value in (-0.9, 0.9, -0.45, 0.45)]


def _whole(responses: Tensor) -> Tensor:
    return responses


def _detail(responses: Tensor) -> Tensor:
    """Honest models respond most to broad changes of colour, which would draw in every start."""
    reach = max(1, min(responses.shape[-2:]) // 4)
    blurred = torch.nn.functional.avg_pool2d(
        responses, 2 * reach + 1, stride=1, padding=reach, count_include_pad=False
    )
    return responses - blurred


def ascend(
    probe: NoiseProbe,
    directions: Tensor,
    radius: float,
    view: View = _whole,
    *,
    steps: int,
    noises: int,
    stride: float = 0.6,
) -> Tensor:
    """Gradient ascent on a sphere. Only the gradient's direction is used, so no unit matters."""
    directions = unit(directions)
    for step in range(steps):
        rows = probe.rows(noises * len(directions))
        starts = probe.noises[rows] + radius * directions.repeat(noises, 1, 1, 1)
        gradients = probe.gradients(starts, rows, lambda response: length(view(response)))
        pull = unit(torch.unflatten(gradients, 0, (noises, -1)).sum(0))
        directions = unit(directions + stride * (0.1 + (1 - step / steps) ** 2) * pull)
    return directions


def _ranked(probe: NoiseProbe, directions: Tensor, radius: float, view: View) -> Tensor:
    responses = probe.residuals(probe.noises[0] + radius * directions) - probe.plain[0]
    return directions[length(view(responses)).argsort(descending=True, stable=True)]


def _distinct(directions: Tensor, seen: list[Tensor]) -> list[Tensor]:
    kept: list[Tensor] = []
    for direction in directions:
        if all(dot(direction, other) < _SAME_DIRECTION for other in seen + kept):
            kept.append(direction)
    return kept


def _fields(probe: NoiseProbe) -> Tensor:
    """Darker, lighter, and random fields from smooth to fine, each with both signs."""
    channels, *sides = probe.denoiser.shape
    fields = [torch.ones(1, channels, *sides)]
    for cells in torch.logspace(0, math.log10(max(sides)), _STARTS // 2 - 1).round().int().tolist():
        coarse = torch.randn(1, channels, cells, cells, generator=probe.generator)
        fields.append(torch.nn.functional.interpolate(coarse, sides, mode="bilinear"))
    return torch.cat([*fields, *(-each for each in fields)])
