"""Whether one log follows from the weights, its prompt and its seed."""

import inspect
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from inspection_enclave.model.building import build_scheduler
from inspection_enclave.replay.retracing import Retrace, retrace
from inspection_enclave.replay.rounding import TF32, disturbed, precision_of
from sentinel_core.logs.log import Array, Log
from sentinel_core.logs.profile import Profile, Sampler
from sentinel_diffusion import schedule
from sentinel_diffusion.settings import call_arguments

Outcome = Literal["matched", "mismatched", "unchecked"]

# In units of the measured rounding error: for one step, and for a log's checked steps together.
STEP_TOLERANCE = 5.0
LOG_TOLERANCE = 2.5
# For how much calmer a logged step is than the model's. Rounding points anywhere, but smoothing
# points back, so this can be tighter. In bfloat16 an anomaly would fit within the other two.
CALM_TOLERANCE = 1.0
# In units of the precision. A sampler's step is a few operations on each value.
SAMPLE_TOLERANCE = 2.0
# Where rounding alone moves a prediction by this share, a match would prove nothing.
_BLURRED = 0.1
# The norms of two draws of n values of noise differ by about 1 / sqrt(n).
_NOISE_DEVIATIONS = 8.0


@dataclass(frozen=True, repr=False)
class ReplayedLog:
    """`seeded` holds where the auditor chose the seed, and the provider had to use it.

    `pinned` holds where the audit's digest covers the log's samples, and not just its predictions.
    """

    log: Log
    texts: Mapping[str, str]
    seed: int | None
    seeded: bool
    steps: Sequence[int]
    pinned: bool = True


@dataclass(frozen=True, repr=False)
class Comparison:
    """The excesses are errors over their tolerances, so above 1 is a mismatch."""

    from_seed: bool
    sample_excess: float
    prediction_excess: float
    conclusive: bool = True

    @property
    def outcome(self) -> Outcome:
        if not (self.sample_excess <= 1 and self.prediction_excess <= 1):
            return "mismatched"
        return "matched" if self.conclusive else "unchecked"


@torch.inference_mode()
def compare(
    pipe: Any, profile: Profile, sampler: Sampler, subject: ReplayedLog, seed: int
) -> Comparison:
    """`seed` is for the enclave's own random numbers."""
    assert subject.log.sample is not None
    predictions, samples = _tensor(subject.log.prediction), _tensor(subject.log.sample)
    sampling, generator = precision_of(predictions), torch.Generator().manual_seed(seed)

    def run() -> Retrace:
        pipe.scheduler = build_scheduler(sampler)
        arguments = call_arguments(sampler.arguments) | _inputs(pipe, subject)
        return retrace(pipe, arguments, Retrace(predictions, samples, subject.steps, generator))

    trace = run()
    if trace.start is None or not _fits(profile, pipe.scheduler, trace, len(samples)):
        return Comparison(False, math.inf, math.inf)
    start_excess = _distance(trace.start, samples[0]) / _sample_tolerance(samples[0], sampling)
    excesses = [start_excess if subject.seeded else 0.0]
    excesses += _transitions(trace, sampling, exact=subject.seeded and trace.noise_from_seed)
    from_seed, sample_excess = start_excess <= 1 and subject.seed is not None, _worst(excesses)

    sizes = np.array([_distance(trace.predictions[step], 0) for step in subject.steps])
    errors = np.array([_distance(trace.predictions[s], predictions[s]) for s in subject.steps])
    calm = np.array([_calm(trace.predictions[s], predictions, s) for s in subject.steps])
    if not np.isfinite(sizes).all():
        return Comparison(from_seed, sample_excess, 0.0, conclusive=False)
    # No result is better than one rounding of itself, so a second run could only widen this.
    precision = max(sampling, TF32)
    rounding = sizes * precision / 3 + np.finfo(np.float32).tiny
    if _excess(errors, calm, rounding) > 1 >= sample_excess:
        networks = [each for each in pipe.components.values() if isinstance(each, torch.nn.Module)]
        with disturbed(networks, precision, generator):
            second = run()
        moved = [_distance(second.predictions[s], trace.predictions[s]) for s in subject.steps]
        rounding = np.maximum(rounding, np.nan_to_num(moved, nan=np.inf))
    blurred = bool((rounding > _BLURRED * sizes).any())
    # Samples that neither a digest nor a seed fixes could have been chosen to fit the predictions.
    free = not subject.pinned and _worst([*_transitions(trace, sampling, exact=True)]) > 1
    return Comparison(
        from_seed, sample_excess, _excess(errors, calm, rounding), not (blurred or free)
    )


def _inputs(pipe: Any, subject: ReplayedLog) -> dict[str, Any]:
    parameters = inspect.signature(pipe.__call__).parameters
    texts = ({"prompt": ""} if "prompt" in parameters else {}) | dict(subject.texts)
    if not all("prompt" in name and name in parameters for name in texts):
        raise ValueError("the prompt has a text that this pipeline does not take")
    # As when a request is answered: texts in lists, and a generator on the CPU.
    inputs: dict[str, Any] = {name: [text] for name, text in texts.items()}
    return inputs | {"generator": torch.Generator().manual_seed(subject.seed or 0)}


def _fits(profile: Profile, scheduler: Any, trace: Retrace, calls: int) -> bool:
    """The detector took these numbers from the profile, on the provider's word."""
    if trace.step != calls or schedule.prediction_type(scheduler) != profile.prediction_type:
        return False
    alpha, sigma = schedule.noise_levels(scheduler, trace.timesteps, trace.indices)
    found = [schedule.on_common_scale(scheduler, trace.timesteps), alpha, sigma]
    claimed = [each[:calls] for each in (profile.timestep, profile.alpha, profile.sigma)]
    return np.allclose(found, claimed, rtol=1e-3, atol=1e-5)


def _transitions(trace: Retrace, precision: float, *, exact: bool) -> Iterable[float]:
    """Where the sampler's noise cannot be drawn again, a step may be off by as much as noise is."""
    logged = trace.logged_samples[1:]
    for ours, other, theirs in zip(trace.successors, trace.alternatives, logged, strict=False):
        slack = 0 if exact else 1 + _NOISE_DEVIATIONS / math.sqrt(ours.numel())
        tolerance = _sample_tolerance(ours, precision) + slack * _distance(ours, other)
        yield _distance(ours, theirs) / tolerance


def _sample_tolerance(sample: Tensor, precision: float) -> float:
    return SAMPLE_TOLERANCE * precision * _distance(sample, 0) + np.finfo(np.float32).tiny.item()


def _calm(ours: Tensor, logged: Tensor, step: int) -> float:
    """How much less the log moves from its previous prediction than the model does."""
    if step == 0:
        return 0.0
    return _distance(ours, logged[step - 1]) - _distance(logged[step], logged[step - 1])


def _excess(errors: Array, calm: Array, rounding: Array) -> float:
    with np.errstate(invalid="ignore"):
        ratios, calmer = errors / rounding, calm / rounding
    together = np.sqrt(np.mean(ratios**2))
    return _worst([*ratios / STEP_TOLERANCE, together / LOG_TOLERANCE, *calmer / CALM_TOLERANCE])


def _worst(values: Sequence[float]) -> float:
    """NaN counts as the worst, which Python's `max` would pass over."""
    return float(np.nan_to_num(values, nan=np.inf, posinf=np.inf).max())


def _distance(one: Tensor, other: Tensor | int) -> float:
    return float(torch.linalg.vector_norm(one.double() - other))


def _tensor(values: Array) -> Tensor:
    return torch.from_numpy(values.astype(np.promote_types(values.dtype, np.float32)))
