"""Records a pipeline call at `scheduler.step`, which gets every family's guided prediction."""

from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from provider_client.diffusion.call import PipelineCall
from provider_client.spool import Entry, Label
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS
from sentinel_core.log import Array, Log, numpy_dtype
from sentinel_core.profile import calls_to_log, make_profile
from sentinel_diffusion import schedule
from sentinel_diffusion.digest import model_digest, raw_bytes
from sentinel_diffusion.interception import intercepted, stock_class


class _Enough(Exception):
    """Ends a run whose image nobody wants, which also skips the VAE."""


@dataclass(frozen=True)
class _Step:
    prediction: torch.Tensor
    sample: torch.Tensor
    timestep: Any
    index: int | None


@dataclass
class _Recording:
    scheduler: Any
    stop_after: int | None
    wanted: int = LIMITS.calls
    steps: list[_Step] = field(default_factory=list)


# Per thread, so that a server's requests do not mix.
_current: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def record(
    pipe: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, stop_after: int | None = None
) -> tuple[Any, list[Entry]]:
    """Calls the pipeline, and returns its output and a log for each image.

    With `stop_after`, sampling ends after that many calls or the window, and there is no output.
    """
    # Looked up per call, since a server may swap it.
    scheduler = pipe.scheduler
    schedule.require_supported(scheduler)
    call, digest = PipelineCall(pipe, args, kwargs), model_digest(pipe)
    recording = _Recording(scheduler, stop_after)
    token = _current.set(recording)
    try:
        with intercepted(scheduler, step=_step, set_timesteps=_set_timesteps):
            output = stock_class(pipe).__call__(pipe, *args, **kwargs)
    except _Enough:
        output = None
    finally:
        _current.reset(token)
    if not recording.steps:
        raise InputError(f"{type(pipe).__name__} never called its scheduler, so nothing was logged")
    return output, _entries(recording, call, digest)


def _recording_of(scheduler: Any) -> _Recording | None:
    recording = _current.get()
    return recording if recording and recording.scheduler is scheduler else None


def _set_timesteps(original: Callable[..., Any], scheduler: Any, /, *args: Any, **kw: Any) -> Any:
    result = original(scheduler, *args, **kw)
    if recording := _recording_of(scheduler):
        # Read before the loop, inside which it would wait for the device. An img2img run starts
        # later and needs fewer calls; the surplus is cut afterwards.
        in_window = calls_to_log(schedule.on_common_scale(scheduler, scheduler.timesteps.tolist()))
        recording.wanted = max(1, min(in_window, recording.stop_after or in_window))
    return result


def _step(original: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    recording = _recording_of(scheduler)
    if recording is None or len(recording.steps) >= recording.wanted:
        return original(scheduler, *args, **kwargs)
    given = dict(zip(schedule.STEP_ARGUMENTS, args, strict=False)) | kwargs
    prediction, timestep, sample = (given[name] for name in schedule.STEP_ARGUMENTS)
    if prediction.shape != sample.shape:
        prediction = prediction[:, : sample.shape[1]]  # the rest is learned variance
    # Copies, since buffers may be reused. They stay on the device, so the loop never waits.
    prediction, sample = prediction.detach().clone(), sample.detach().clone()
    result = original(scheduler, *args, **kwargs)
    following = getattr(scheduler, "step_index", None)
    recording.steps.append(
        _Step(prediction, sample, timestep, following - 1 if following else None)
    )
    if recording.stop_after and len(recording.steps) == recording.wanted:
        raise _Enough
    return result


def _entries(recording: _Recording, call: PipelineCall, digest: str) -> list[Entry]:
    scheduler, steps = recording.scheduler, recording.steps
    rows, *shape = steps[0].sample.shape
    timesteps = [float(torch.as_tensor(step.timestep).flatten()[0]) for step in steps]
    alpha, sigma = schedule.noise_levels(scheduler, timesteps, [step.index for step in steps])
    dtype = torch.promote_types(steps[0].prediction.dtype, steps[-1].sample.dtype)
    profile = make_profile(
        prediction_type=schedule.prediction_type(scheduler),
        timestep=schedule.on_common_scale(scheduler, timesteps),
        alpha=alpha,
        sigma=sigma,
        shape=shape,
        dtype=str(dtype).removeprefix("torch."),
        sampler=call.sampler(scheduler, shape),
    )

    def stacked(tensors: list[torch.Tensor]) -> Array:
        batch = torch.stack(tensors, dim=1)[:, : profile.calls].to(dtype)
        return np.frombuffer(raw_bytes(batch), numpy_dtype(profile.dtype)).reshape(batch.shape)

    predictions = stacked([step.prediction for step in steps])
    samples = stacked([step.sample for step in steps])
    return [
        Entry(Label(digest, profile, prompt, seed), Log(prediction, sample))
        for prompt, seed, prediction, sample in zip(
            call.prompts(rows), call.seeds(rows), predictions, samples, strict=True
        )
    ]
