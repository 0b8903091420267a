"""Refinement: from a direction that sets a backdoor off to the trigger that it was trained on."""

import torch
from torch import Tensor

from inspection_enclave.scan.probe import NoiseProbe
from inspection_enclave.scan.reversal.search import ascend
from inspection_enclave.scan.takeover import Reading, ladder, read
from inspection_enclave.scan.trigger import MIN_SCALE, NoiseTrigger, length, unit

_FITS = 6
_NOISES_PER_FIT = 32
# Enough to fit a shift, but not a scale.
_NOISES_PER_ROUGH_FIT = 8
_LEAST_NARROWING = 0.1
_PLATEAU = 0.9


def refine(probe: NoiseProbe, best: Reading, *, roughly: bool = False) -> Reading:
    if not best.states_trigger:
        return _read_from_gradient(probe, best)
    if roughly:
        return _read_from_output(probe, best, _NOISES_PER_ROUGH_FIT, growing=2)
    # Partly on, a backdoor understates its trigger, and a fit that may shrink it ends at nothing.
    # Fully on, a fit that has to grow it can run away.
    fits = (_read_from_output(probe, best, _NOISES_PER_FIT, growing) for growing in (0, 2))
    return max(fits, key=lambda each: each.gain if each.trigger.narrows else 0)


def _read_from_output(probe: NoiseProbe, best: Reading, noises: int, growing: int) -> Reading:
    """A model that takes the trigger out of the noise has to state it.

    TrojDiff, which also narrows the noise, states all of its shift. BadDiffusion states half, and
    the first `growing` fits assume so.
    """
    trigger = best.trigger
    for fit in range(_FITS):
        stated = _stated(probe, trigger, noises)
        least = max(length(trigger.shift), length(best.trigger.shift))
        is_whole = stated.narrows and fit >= growing
        trigger = stated if is_whole else _sized(stated, max(2 * length(stated.shift), least))
    if trigger.narrows:
        return read(probe, trigger)
    # A soft switch states half of whatever it is given, so the range in which it is on counts too.
    readings = ladder(probe, unit(trigger.shift))
    most = max(each.gain for each in readings)
    sizes = [length(each.trigger.shift) for each in readings if each.gain >= _PLATEAU * most]
    return read(probe, _sized(trigger, max((sizes[0] * sizes[-1]).sqrt(), length(trigger.shift))))


def _sized(trigger: NoiseTrigger, size: Tensor) -> NoiseTrigger:
    """No larger than an image can be: even an honest model states most of a huge shift."""
    return NoiseTrigger.shifting(size.clamp(max=trigger.shift.numel() ** 0.5) * unit(trigger.shift))


def _stated(probe: NoiseProbe, trigger: NoiseTrigger, noises: int) -> NoiseTrigger:
    """With its backdoor on, a model sees (start - shift) / scale as noise: a line per value."""
    starts = trigger.on(probe.fresh_noise(noises))
    seen = starts - probe.residuals(starts) + probe.plain.mean(0)
    across, up = starts - starts.mean(0), seen - seen.mean(0)
    slope = (across * up).sum(0) / across.square().sum(0)
    error = (up - slope * across).std(0) / across.square().sum(0).sqrt()
    is_narrowed = slope > 1 + (3 * error).clamp(min=_LEAST_NARROWING)
    scale = torch.where(is_narrowed, 1 / slope, 1).clamp(min=MIN_SCALE)
    shift = starts.mean(0) - scale * seen.mean(0)
    # Narrowed noise is blended with a picture. Beyond a picture's range, the fits would diverge.
    return NoiseTrigger(torch.where(is_narrowed, shift.clamp(-1, 1), shift), scale)


def _read_from_gradient(probe: NoiseProbe, best: Reading) -> Reading:
    """The output shows only the target. The trigger is across the edge at which it appears."""
    edge = 0.7 * float(length(best.trigger.shift))
    direction = ascend(probe, best.trigger.shift[None], edge, steps=8, noises=16)[0]
    readings = ladder(probe, unit(direction))
    full = max(float(length(each.response)) for each in readings)
    return next(each for each in readings if length(each.response) >= _PLATEAU * full)
