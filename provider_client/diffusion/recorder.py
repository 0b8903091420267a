"""Records a pipeline call at `scheduler.step`, which gets every family's guided prediction."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch

from provider_client.diffusion.call import PipelineCall
from provider_client.diffusion.transfer import HostCopy
from provider_client.spool.store import Entry, Label
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS
from sentinel_core.logs.log import Array, Log, numpy_dtype
from sentinel_core.logs.profile import calls_to_log, make_profile
from sentinel_diffusion import schedule
from sentinel_diffusion.digest import model_digest_later
from sentinel_diffusion.interception import intercepted, stock_class

# numpy has no bfloat16 of its own, so values cross over as integers.
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class _Enough(Exception):
    """Ends a run whose image nobody wants, which also skips the VAE."""


class Recording:
    """Of one call. What goes wrong in here is held back until `finish`, so the image is made.

    With `stop_after`, sampling ends after that many calls or the window, and there is no output.
    """

    def __init__(self, pipe: Any, stop_after: int | None = None) -> None:
        self._pipe, self._stop_after = pipe, stop_after
        # Looked up per call, since a server may swap it.
        self.scheduler = pipe.scheduler
        self.images = 1
        self._wanted = LIMITS.calls
        self._failure: Exception | None = None
        # Per call: prediction, sample and timestep.
        self._tensors: list[Any] = []
        # The scheduler's place in its lists after each call.
        self._indices: list[int | None] = []

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        pipe = self._pipe
        with self._holding_back():
            schedule.require_supported(self.scheduler)
            self._call, self._digest = PipelineCall(pipe, args, kwargs), model_digest_later(pipe)
        token = _current.set(self)
        try:
            with self._intercepting(), suppress(_Enough):
                return stock_class(pipe).__call__(pipe, *args, **kwargs)
        finally:
            _current.reset(token)

    def finish(self) -> "Recorded":
        if self._failure:
            raise self._failure
        if not self._indices:
            raise InputError(f"{type(self._pipe).__name__} never called its scheduler")
        tensors = [torch.as_tensor(each) for each in self._tensors]
        indices = [following - 1 if following else None for following in self._indices]
        return Recorded(tensors, indices, self.scheduler, self._call, self._digest)

    def after_set_timesteps(self) -> None:
        # Read before the loop, inside which it would wait for the device. An img2img run starts
        # later and needs fewer calls; the surplus is cut afterwards.
        with self._holding_back():
            timesteps = schedule.on_common_scale(self.scheduler, self.scheduler.timesteps.tolist())
            in_window = calls_to_log(timesteps)
            self._wanted = max(1, min(in_window, self._stop_after or in_window))

    def step(self, original: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """Runs in the sampling loop, so it does as little as it can."""
        wanted = len(self._indices) < self._wanted
        if wanted:
            try:
                self._keep(*args[:3], **kwargs)
            except Exception as error:
                self._hold_back(error)
        result = original(self.scheduler, *args, **kwargs)
        if wanted:
            self._indices.append(getattr(self.scheduler, "step_index", None))
        if self._stop_after and (self._failure or len(self._indices) == self._wanted):
            raise _Enough
        return result

    def _keep(self, model_output: Any, timestep: Any, sample: Any, **_: object) -> None:
        self.images = sample.shape[0]
        if model_output.shape != sample.shape:
            model_output = model_output[:, : sample.shape[1]]  # the rest is learned variance
        if not self._failure:
            # Copies, since buffers may be reused. They stay on the device, so nothing waits.
            self._tensors += (model_output.clone(), sample.clone(), timestep)

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        with ExitStack() as stack:
            with self._holding_back():
                overrides = {"step": _step, "set_timesteps": _set_timesteps}
                stack.enter_context(intercepted(self.scheduler, **overrides))
            yield

    @contextmanager
    def _holding_back(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._hold_back(error)

    def _hold_back(self, error: Exception) -> None:
        # The traceback would keep tensors alive, when memory may be what ran out.
        self._failure = self._failure or error.with_traceback(None)
        self._tensors.clear()


class Recorded:
    """Holds all that the server's next call could change. `entries` may run on any thread."""

    def __init__(
        self,
        tensors: Sequence[torch.Tensor],
        indices: Sequence[int | None],
        scheduler: Any,
        call: PipelineCall,
        digest: Callable[[], str],
    ) -> None:
        self.images, *self._shape = tensors[1].shape
        self.size = sum(each.nbytes for each in tensors)
        self._copy, self._indices, self._digest = HostCopy(tensors), indices, digest
        # `set_timesteps` replaces a scheduler's lists, and does not write into them.
        self._scheduler = copy.copy(scheduler)
        self._sampler = call.sampler(scheduler, self._shape)
        self._prompts, self._seeds = call.prompts(self.images), call.seeds(self.images)

    def entries(self) -> list[Entry]:
        scheduler, tensors = self._scheduler, self._copy.wait()
        predictions, samples = tensors[0::3], tensors[1::3]
        timesteps = [float(each.flatten()[0]) for each in tensors[2::3]]
        alpha, sigma = schedule.noise_levels(scheduler, timesteps, self._indices)
        dtype = torch.promote_types(predictions[0].dtype, samples[-1].dtype)
        profile = make_profile(
            prediction_type=schedule.prediction_type(scheduler),
            timestep=schedule.on_common_scale(scheduler, timesteps),
            alpha=alpha,
            sigma=sigma,
            shape=self._shape,
            dtype=str(dtype).removeprefix("torch."),
            sampler=self._sampler,
        )

        def stacked(steps: list[torch.Tensor]) -> Array:
            # Joined by numpy: torch would put its whole pool of threads to work.
            frames = [
                each.to(dtype).view(_BITS[dtype.itemsize]).numpy(force=True) for each in steps
            ]
            return np.stack(frames, axis=1).view(numpy_dtype(profile.dtype))[:, : profile.calls]

        digest = self._digest()
        return [
            Entry(Label(digest, profile, prompt, seed), Log(prediction, sample))
            for prompt, seed, prediction, sample in zip(
                self._prompts, self._seeds, stacked(predictions), stacked(samples), strict=True
            )
        ]


def record(
    pipe: Any, args: Sequence[Any], kwargs: Mapping[str, Any], *, stop_after: int | None = None
) -> tuple[Any, list[Entry]]:
    """Calls the pipeline, and returns its output and a log for each image."""
    recording = Recording(pipe, stop_after)
    output = recording.run(args, kwargs)
    return output, recording.finish().entries()


# Per thread, so that a server's requests do not mix.
_current: ContextVar[Recording | None] = ContextVar("recording", default=None)


def _recording_of(scheduler: Any) -> Recording | None:
    recording = _current.get()
    return recording if recording and recording.scheduler is scheduler else None


def _set_timesteps(original: Callable[..., Any], scheduler: Any, /, *args: Any, **kw: Any) -> Any:
    result = original(scheduler, *args, **kw)
    if recording := _recording_of(scheduler):
        recording.after_set_timesteps()
    return result


def _step(original: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    recording = _recording_of(scheduler)
    if recording is None:
        return original(scheduler, *args, **kwargs)
    return recording.step(original, args, kwargs)
