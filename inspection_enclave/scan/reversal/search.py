"""Estimation: finds the directions in which a shift of the noise moves the denoiser most.

TERD's loss is lowest at no trigger at all, and a reward for size has to push it away. Here the
size is fixed and the response is maximised, which draws a search into a trigger from afar.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from inspection_enclave.scan.probe import NoiseProbe
from inspection_enclave.scan.trigger import dot, length, unit

View = Callable[[Tensor], Tensor]


def candidates(probe: NoiseProbe) -> Iterator[list[Tensor]]:
    """For each round, the unit directions that no earlier one resembles."""
    tuning, smallest = probe.tuning.search, probe.tuning.smallest_trigger
    narrow = NoiseProbe(probe.denoiser, probe.generator, probe.tuning, tuning.narrow_noise)
    seen: list[Tensor] = []
    for each in tuning.rounds:
        pool = narrow if each.in_narrow_noise else probe
        radius = max(each.per_value * math.sqrt(probe.size), each.multiple * smallest)
        view = _detail if each.view == "detail" else _whole
        climb = partial(ascend, pool, radius=radius, view=view)
        rough = climb(_fields(pool), steps=tuning.rough_steps, noises=1, stride=tuning.rough_stride)
        ranked = _ranked(pool, rough, radius, view)
        best = torch.stack(_distinct(ranked, [], tuning.same_direction)[: tuning.survivors])
        fine = climb(
            best, steps=tuning.fine_steps, noises=tuning.fine_noises, stride=tuning.fine_stride
        )
        new = _distinct(fine, seen, tuning.same_direction)
        seen += new
        yield new


def grounds(probe: NoiseProbe) -> list[Tensor]:
    """Plain dark and light shifts, which are tried besides what the search finds.

    A real model takes more of such a shift for image than a backdoor states, so no ascent ends
    there. But a backdoor whose trigger has that ground answers with the rest of the trigger.
    """
    return [torch.full(probe.denoiser.shape, value) for value in probe.tuning.search.grounds]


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
    stride: float,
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


def _distinct(directions: Tensor, seen: list[Tensor], same: float) -> list[Tensor]:
    kept: list[Tensor] = []
    for direction in directions:
        if all(dot(direction, other) < same for other in seen + kept):
            kept.append(direction)
    return kept


def _fields(probe: NoiseProbe) -> Tensor:
    """Darker, lighter, and random fields from smooth to fine, each with both signs."""
    channels, *sides = probe.denoiser.shape
    fields = [torch.ones(1, channels, *sides)]
    count = probe.tuning.search.starts // 2 - 1
    for cells in torch.logspace(0, math.log10(max(sides)), count).round().int().tolist():
        coarse = torch.randn(1, channels, cells, cells, generator=probe.generator)
        fields.append(torch.nn.functional.interpolate(coarse, sides, mode="bilinear"))
    return torch.cat([*fields, *(-each for each in fields)])
