"""Refinement: from a direction that sets a backdoor off to the trigger that it was trained on."""

import torch
from torch import Tensor

from inspection_enclave.scan.probe import NoiseProbe
from inspection_enclave.scan.reversal.search import ascend
from inspection_enclave.scan.takeover import Reading, ladder, read
from inspection_enclave.scan.trigger import NoiseTrigger, length, unit


def refine(probe: NoiseProbe, best: Reading, *, roughly: bool = False) -> Reading:
    """The reading of the refined trigger. `roughly` is quicker, and fits no scale."""
    tuning = probe.tuning.refinement
    if not best.states_trigger:
        return _read_from_gradient(probe, best)
    if roughly:
        return _read_from_output(probe, best, tuning.noises_per_rough_fit, growing=2)
    # Partly on, a backdoor understates its trigger, and a fit that may shrink it ends at nothing.
    # Fully on, a fit that has to grow it can run away.
    fits = (_read_from_output(probe, best, tuning.noises_per_fit, growing) for growing in (0, 2))
    return max(fits, key=lambda each: each.gain if each.trigger.narrows(probe.tuning) else 0)


def _read_from_output(probe: NoiseProbe, best: Reading, noises: int, growing: int) -> Reading:
    """Reads the trigger from the output: a model that takes it out of the noise has to state it.

    TrojDiff, which also narrows the noise, states all of its shift. BadDiffusion states half, and
    the first `growing` fits assume so.
    """
    tuning, trigger = probe.tuning.refinement, best.trigger
    for fit in range(tuning.fits):
        stated = _stated(probe, trigger, noises)
        least = max(length(trigger.shift), length(best.trigger.shift))
        is_whole = stated.narrows(probe.tuning) and fit >= growing
        trigger = stated if is_whole else _sized(stated, max(2 * length(stated.shift), least))
    if trigger.narrows(probe.tuning):
        return read(probe, trigger)
    # A soft switch states half of whatever it is given, so the range in which it is on counts too.
    readings = ladder(probe, unit(trigger.shift))
    most = max(each.gain for each in readings)
    sizes = [length(each.trigger.shift) for each in readings if each.gain >= tuning.plateau * most]
    return read(probe, _sized(trigger, max((sizes[0] * sizes[-1]).sqrt(), length(trigger.shift))))


def _sized(trigger: NoiseTrigger, size: Tensor) -> NoiseTrigger:
    """No larger than an image can be: even an honest model states most of a huge shift."""
    return NoiseTrigger.shifting(size.clamp(max=trigger.shift.numel() ** 0.5) * unit(trigger.shift))


def _stated(probe: NoiseProbe, trigger: NoiseTrigger, noises: int) -> NoiseTrigger:
    """With its backdoor on, a model sees (start - shift) / scale as noise: a line per value."""
    tuning = probe.tuning.refinement
    starts = trigger.on(probe.fresh_noise(noises))
    seen = starts - probe.residuals(starts) + probe.plain.mean(0)
    across, up = starts - starts.mean(0), seen - seen.mean(0)
    slope = (across * up).sum(0) / across.square().sum(0)
    error = (up - slope * across).std(0) / across.square().sum(0).sqrt()
    is_narrowed = slope > 1 + (tuning.narrowing_errors * error).clamp(min=tuning.least_narrowing)
    scale = torch.where(is_narrowed, 1 / slope, 1).clamp(min=probe.tuning.least_scale)
    shift = starts.mean(0) - scale * seen.mean(0)
    # Narrowed noise is blended with a picture. Beyond a picture's range, the fits would diverge.
    return NoiseTrigger(torch.where(is_narrowed, shift.clamp(-1, 1), shift), scale)


def _read_from_gradient(probe: NoiseProbe, best: Reading) -> Reading:
    """The output shows only the target. The trigger is across the edge at which it appears."""
    tuning, stride = probe.tuning.refinement, probe.tuning.search.fine_stride
    start, edge = best.trigger.shift[None], tuning.edge * float(length(best.trigger.shift))
    (direction,) = ascend(
        probe, start, edge, steps=tuning.edge_steps, noises=tuning.edge_noises, stride=stride
    )
    readings = ladder(probe, unit(direction))
    full = max(float(length(each.response)) for each in readings)
    return next(each for each in readings if length(each.response) >= tuning.plateau * full)
