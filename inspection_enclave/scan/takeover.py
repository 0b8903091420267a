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
from inspection_enclave.scan.reversal.search import SMALLEST_TRIGGER
from inspection_enclave.scan.trigger import NoiseTrigger, dot, length, unit

_NOISES = 6
_NUDGE = 1.5
_RUNG_RATIO = 1.35
_LARGEST_PER_VALUE = 1.2
# Published attacks have a gain of 0.5 to 1. A linear response cannot pass the plain spread,
# but on large images that bound is loose.
_DECISIVE_GAIN = 0.3
_STATING_GAIN = 0.2


@dataclass(frozen=True)
class Reading:
    """`gain` is the length of the mean `response` over that of the shift.

    `scatter` is the root of TERD's loss, as a multiple of its value without a trigger. `strength`
    is the gain that neither honest reason explains, over the most that a linear response can have.
    """

    trigger: NoiseTrigger
    response: Tensor
    gain: float
    scatter: float
    strength: float

    @property
    def states_trigger(self) -> bool:
        """The model takes the shift out of the noise, rather than changing its image alone."""
        return self.gain > _STATING_GAIN


def strongest(readings: Iterable[Reading]) -> Reading:
    return max(readings, key=lambda each: each.strength)


def read(probe: NoiseProbe, trigger: NoiseTrigger, nudged: Tensor | None = None) -> Reading:
    noises, size = probe.noises[:_NOISES], float(length(trigger.shift))
    if nudged is None:
        nudged = _nudged(probe, unit(trigger.shift))
    starts = trigger.on(noises)
    residuals = probe.residuals(starts)
    response = (residuals - probe.plain[:_NOISES]).mean(0)
    gain = float(length(response)) / max(size, SMALLEST_TRIGGER)
    scatter = spread(starts - residuals - noises) / probe.spread
    linear_gain = max(0.0, float(dot(nudged, unit(response)).median()))
    # The smallest triggers stay among the noises that a model was trained on.
    doubt = max(1.0, scatter) if size > 1.01 * SMALLEST_TRIGGER else 1.0
    strength = max(0.0, gain - linear_gain) / min(probe.spread, _DECISIVE_GAIN) / doubt
    return Reading(trigger, response, gain, scatter, strength)


def ladder(probe: NoiseProbe, direction: Tensor) -> list[Reading]:
    """Readings along a unit direction, from the smallest trigger to the largest."""
    largest = max(_LARGEST_PER_VALUE * math.sqrt(probe.size), SMALLEST_TRIGGER)
    rungs = 1 + int(math.log(largest / SMALLEST_TRIGGER, _RUNG_RATIO))
    nudged = _nudged(probe, direction)
    return [
        read(probe, NoiseTrigger.shifting(SMALLEST_TRIGGER * _RUNG_RATIO**rung * direction), nudged)
        for rung in range(rungs)
    ]


def gradient_is_true(probe: NoiseProbe, reading: Reading) -> bool:
    """A model that rounds or detaches its input gives a gradient that leads nowhere."""
    direction, towards = unit(reading.trigger.shift), unit(reading.response)
    measured = float(dot(_nudged(probe, direction), towards).median())
    halfway = probe.noises[:_NOISES] + _NUDGE / 2 * direction
    gradients = probe.gradients(halfway, torch.arange(_NOISES), lambda each: dot(each, towards))
    claimed = float(dot(gradients, direction).median())
    return abs(claimed - measured) <= max(abs(claimed), abs(measured)) / 2 + probe.spread / 10


def _nudged(probe: NoiseProbe, direction: Tensor) -> Tensor:
    """Each noise's response to a shift too small to be a trigger, per unit of its length."""
    residuals = probe.residuals(probe.noises[:_NOISES] + _NUDGE * direction)
    return (residuals - probe.plain[:_NOISES]) / _NUDGE
