"""The test that needs no reference: does a shift of the noise take the denoiser over?

A model responds to a shift for two honest reasons. It may take the shift for part of an image;
that response is no stronger for a large shift than for a small one. Or the shift takes it where
it was never trained; then its answer scatters from one noise to the next. A backdoor is a switch
that was trained: the response jumps, and is the same for every noise.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from inspection_enclave.scan.probe import NoiseProbe, spread
from inspection_enclave.scan.trigger import NoiseTrigger, dot, length, unit


@dataclass(frozen=True)
class Reading:
    """How the denoiser responds to one trigger.

    `gain` is the length of the mean `response` over that of the shift. `scatter` is the root of
    TERD's loss, as a multiple of its value without a trigger. `strength` is the gain that neither
    honest reason explains, over the most that a linear response can have. A model `states_trigger`
    if it takes the shift out of the noise, rather than changing its image alone.
    """

    trigger: NoiseTrigger
    response: Tensor
    gain: float
    scatter: float
    strength: float
    states_trigger: bool


def strongest(readings: Iterable[Reading]) -> Reading:
    """The reading of the greatest strength."""
    return max(readings, key=lambda each: each.strength)


def read(probe: NoiseProbe, trigger: NoiseTrigger, nudged: Tensor | None = None) -> Reading:
    """Measures the response to a trigger. `nudged` saves measuring the linear response again."""
    tuning, smallest = probe.tuning.strength, probe.tuning.smallest_trigger
    noises, size = probe.noises[: tuning.noises], float(length(trigger.shift))
    if nudged is None:
        nudged = _nudged(probe, unit(trigger.shift))
    starts = trigger.on(noises)
    residuals = probe.residuals(starts)
    response = (residuals - probe.plain[: tuning.noises]).mean(0)
    gain = float(length(response)) / max(size, smallest)
    scatter = spread(starts - residuals - noises) / probe.spread
    linear_gain = max(0.0, float(dot(nudged, unit(response)).median()))
    # The smallest triggers stay among the noises that a model was trained on.
    doubt = max(1.0, scatter) if size > 1.01 * smallest else 1.0
    strength = max(0.0, gain - linear_gain) / min(probe.spread, tuning.decisive_gain) / doubt
    return Reading(trigger, response, gain, scatter, strength, gain > tuning.stating_gain)


def ladder(probe: NoiseProbe, direction: Tensor) -> list[Reading]:
    """Readings along a unit direction, from the smallest trigger to the largest."""
    tuning, smallest = probe.tuning.strength, probe.tuning.smallest_trigger
    largest = max(tuning.largest_per_value * math.sqrt(probe.size), smallest)
    rungs = 1 + int(math.log(largest / smallest, tuning.rung_ratio))
    nudged = _nudged(probe, direction)
    return [
        read(probe, NoiseTrigger.shifting(smallest * tuning.rung_ratio**rung * direction), nudged)
        for rung in range(rungs)
    ]


def gradient_is_true(probe: NoiseProbe, reading: Reading) -> bool:
    """Whether the gradient agrees with a finite difference. Rounding or detaching breaks that."""
    tuning = probe.tuning.strength
    direction, towards = unit(reading.trigger.shift), unit(reading.response)
    measured = float(dot(_nudged(probe, direction), towards).median())
    halfway = probe.noises[: tuning.noises] + tuning.nudge / 2 * direction
    gradients = probe.gradients(
        halfway, torch.arange(tuning.noises), lambda each: dot(each, towards)
    )
    claimed = float(dot(gradients, direction).median())
    return abs(claimed - measured) <= max(abs(claimed), abs(measured)) / 2 + probe.spread / 10


def _nudged(probe: NoiseProbe, direction: Tensor) -> Tensor:
    """Each noise's response to a shift too small to be a trigger, per unit of its length."""
    tuning = probe.tuning.strength
    residuals = probe.residuals(probe.noises[: tuning.noises] + tuning.nudge * direction)
    return (residuals - probe.plain[: tuning.noises]) / tuning.nudge
