"""Whether one log follows from the weights, its prompt and its seed.

1. Runs the pipeline along the log, and the denoiser at the drawn steps.
2. Checks the profile's noise levels against the scheduler's.
3. Checks the first sample against the seed, and each later one against the step before it.
4. Checks the drawn predictions. If they are off by more than one rounding, it measures how far
   rounding moves them in this model, and judges by that.
"""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from inspection_enclave.arithmetic import EnclaveArithmetic
from inspection_enclave.model.building import build_scheduler
from inspection_enclave.replay.retracing import Retrace, denoiser_of, retrace
from inspection_enclave.replay.rounding import (
    coarsest,
    disturbed,
    precision_of_values,
    precision_of_weights,
    spacing,
)
from inspection_enclave.replay.tuning import REPLAY_TUNING, ReplayTuning
from sentinel_core.logs.log import Array, Log
from sentinel_core.logs.profile import Dtype, Profile, Sampler
from sentinel_diffusion import schedule
from sentinel_diffusion.seeded_noise import draws_known_noise
from sentinel_diffusion.settings import call_arguments

Outcome = Literal["matched", "mismatched", "unchecked"]


@dataclass(frozen=True, repr=False)
class ReplayedLog:
    """A log, with its prompt's texts, its seed and the steps at which to check it.

    It is `seeded` if the provider had to use this seed. It is `pinned` if the audit's digest covers
    its samples, and not just its predictions.
    """

    log: Log
    texts: Mapping[str, str]
    seed: int | None
    seeded: bool
    steps: Sequence[int]
    pinned: bool = True


@dataclass(frozen=True, repr=False)
class Comparison:
    """How far a log is off. An excess is an error over its tolerance, so above 1 is a mismatch."""

    from_seed: bool
    sample_excess: float
    prediction_excess: float
    conclusive: bool = True

    @property
    def outcome(self) -> Outcome:
        """What the report counts it as."""
        if not (self.sample_excess <= 1 and self.prediction_excess <= 1):
            return "mismatched"
        return "matched" if self.conclusive else "unchecked"


UNCHECKED = Comparison(from_seed=False, sample_excess=0, prediction_excess=0, conclusive=False)


def offered_precision(pipe: Any, profile: Profile, autocast: Dtype | None = None) -> Dtype:
    """The precision whose tolerance applies. The offer fixed it before any log was made."""
    weights = precision_of_weights(denoiser_of(pipe))
    return coarsest([profile.dtype, weights, autocast or weights])


def compare(
    pipe: Any,
    profile: Profile,
    sampler: Sampler,
    subject: ReplayedLog,
    seed: int,
    *,
    autocast: Dtype | None = None,
    tuning: ReplayTuning = REPLAY_TUNING,
) -> Comparison:
    """Compares a log with what the pipeline computes. `seed` is for the enclave's own draws."""
    drawn_in = {profile.dtype, precision_of_weights(denoiser_of(pipe))}
    if subject.seeded and not all(map(draws_known_noise, drawn_in)):
        return UNCHECKED

    def within(precision: Dtype) -> Comparison:
        with torch.inference_mode(), EnclaveArithmetic():
            return _compare(pipe, profile, sampler, subject, seed, spacing(precision), tuning)

    offered = offered_precision(pipe, profile, autocast)
    comparison = within(offered)
    apparent = precision_of_values(_tensor(subject.log.prediction))
    # Values that are coarser than offered come from autocast, or were rounded to gain tolerance.
    # Nothing tells the two apart, so a log that needs their tolerance is unchecked.
    if comparison.outcome == "mismatched" and spacing(apparent) > spacing(offered):
        return replace(within(apparent), conclusive=False)
    return comparison


def _compare(
    pipe: Any,
    profile: Profile,
    sampler: Sampler,
    subject: ReplayedLog,
    seed: int,
    precision: float,
    tuning: ReplayTuning,
) -> Comparison:
    assert subject.log.sample is not None
    predictions, samples = _tensor(subject.log.prediction), _tensor(subject.log.sample)
    generator = torch.Generator().manual_seed(seed)

    def run() -> Retrace:
        pipe.scheduler = build_scheduler(sampler)
        arguments = call_arguments(sampler.arguments) | _inputs(pipe, subject)
        return retrace(pipe, arguments, Retrace(predictions, samples, subject.steps, generator))

    trace = run()
    if trace.start is None or not _fits(profile, pipe.scheduler, trace, len(samples), tuning):
        return Comparison(False, math.inf, math.inf)
    allowed = tuning.sample_tolerance * max(precision, tuning.finest_sampler_spacing)
    start_excess = _distance(trace.start, samples[0]) / _share_of(samples[0], allowed)
    excesses = [start_excess if subject.seeded else 0.0]
    exact = subject.seeded and trace.noise_from_seed
    excesses += _transitions(trace, allowed, 0 if exact else tuning.noise_deviations)
    from_seed, sample_excess = start_excess <= 1 and subject.seed is not None, _worst(excesses)

    sizes = np.array([_distance(trace.predictions[step], 0) for step in subject.steps])
    errors = np.array([_distance(trace.predictions[s], predictions[s]) for s in subject.steps])
    calm = np.array([_calm(trace.predictions[s], predictions, s) for s in subject.steps])
    if not np.isfinite(sizes).all():
        return Comparison(from_seed, sample_excess, 0.0, conclusive=False)
    # No result is better than one rounding of itself, so a second run could only widen this.
    one_rounding = tuning.rounding_share * max(precision, tuning.finest_layer_spacing)
    rounding = sizes * one_rounding + np.finfo(np.float32).tiny
    if _excess(errors, calm, rounding, tuning) > 1 >= sample_excess:
        with disturbed(networks_of(pipe), one_rounding, generator):
            second = run()
        moved = [_distance(second.predictions[s], trace.predictions[s]) for s in subject.steps]
        rounding = np.maximum(rounding, np.nan_to_num(moved, nan=np.inf))
    blurred = bool((rounding > tuning.blurred * sizes).any())
    # Samples that neither a digest nor a seed fixes could have been chosen to fit the predictions.
    free = not subject.pinned and _worst([*_transitions(trace, allowed, 0)]) > 1
    excess = _excess(errors, calm, rounding, tuning)
    return Comparison(from_seed, sample_excess, excess, not (blurred or free))


def networks_of(pipe: Any) -> list[torch.nn.Module]:
    """A pipeline's components that have weights."""
    return [each for each in pipe.components.values() if isinstance(each, torch.nn.Module)]


def _inputs(pipe: Any, subject: ReplayedLog) -> dict[str, Any]:
    parameters = inspect.signature(pipe.__call__).parameters
    texts = ({"prompt": ""} if "prompt" in parameters else {}) | dict(subject.texts)
    if not all("prompt" in name and name in parameters for name in texts):
        raise ValueError("the prompt has a text that this pipeline does not take")
    # As when a request is answered: texts in lists, and a generator on the CPU.
    inputs: dict[str, Any] = {name: [text] for name, text in texts.items()}
    return inputs | {"generator": torch.Generator().manual_seed(subject.seed or 0)}


def _fits(
    profile: Profile, scheduler: Any, trace: Retrace, calls: int, tuning: ReplayTuning
) -> bool:
    """The detector took these numbers from the profile, on the provider's word."""
    if trace.step != calls or schedule.prediction_type(scheduler) != profile.prediction_type:
        return False
    alpha, sigma = schedule.noise_levels(scheduler, trace.timesteps, trace.indices)
    found = [schedule.on_common_scale(scheduler, trace.timesteps), alpha, sigma]
    claimed = [each[:calls] for each in (profile.timestep, profile.alpha, profile.sigma)]
    return np.allclose(found, claimed, *tuning.schedule_tolerance)


def _transitions(trace: Retrace, allowed: float, noise_deviations: float) -> Iterable[float]:
    """With `noise_deviations`, a step may also be off by as much as the sampler's noise is."""
    logged = trace.logged_samples[1:]
    for ours, other, theirs in zip(trace.successors, trace.alternatives, logged, strict=False):
        slack = 1 + noise_deviations / math.sqrt(ours.numel()) if noise_deviations else 0
        yield _distance(ours, theirs) / (_share_of(ours, allowed) + slack * _distance(ours, other))


def _share_of(sample: Tensor, share: float) -> float:
    return share * _distance(sample, 0) + np.finfo(np.float32).tiny.item()


def _calm(ours: Tensor, logged: Tensor, step: int) -> float:
    """How much less the log moves from its previous prediction than the model does."""
    if step == 0:
        return 0.0
    return _distance(ours, logged[step - 1]) - _distance(logged[step], logged[step - 1])


def excess_of(errors: Array, rounding: Array, tuning: ReplayTuning) -> float:
    """The errors over their tolerances: each alone, or all together if that is worse."""
    with np.errstate(invalid="ignore"):
        ratios = errors / rounding
    together = np.sqrt(np.mean(ratios**2))
    return _worst([*ratios / tuning.step_tolerance, together / tuning.log_tolerance])


def _excess(errors: Array, calm: Array, rounding: Array, tuning: ReplayTuning) -> float:
    with np.errstate(invalid="ignore"):
        calmer = calm / rounding / tuning.calm_tolerance
    return _worst([excess_of(errors, rounding, tuning), *calmer])


def _worst(values: Sequence[float]) -> float:
    """The largest excess. NaN counts as the worst, which Python's `max` would pass over."""
    return float(np.nan_to_num(values, nan=np.inf, posinf=np.inf).max())


def _distance(one: Tensor, other: Tensor | int) -> float:
    return float(torch.linalg.vector_norm(one.double() - other))


def _tensor(values: Array) -> Tensor:
    """A log's array, in float32 or finer."""
    return torch.from_numpy(values.astype(np.promote_types(values.dtype, np.float32)))
