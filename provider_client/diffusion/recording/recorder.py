"""Records a pipeline call at `scheduler.step`, which gets every family's guided prediction."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch

from provider_client.diffusion.recording.call import PipelineCall
from provider_client.diffusion.recording.recorded import Recorded, Trajectories
from provider_client.models.catalogue import Catalogue
from provider_client.spool.file import Entry, profile_without_calls
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS
from sentinel_core.logs.profile import ITEM_BYTES, calls_to_log
from sentinel_diffusion import schedule
from sentinel_diffusion.digest import model_digest_later
from sentinel_diffusion.extras import denoisers
from sentinel_diffusion.interception import intercepted
from sentinel_diffusion.settings import signature_of
from sentinel_diffusion.traffic import not_traffic

_CALLBACK = "callback_on_step_end"


class _Enough(Exception):
    """Ends a run whose image nobody wants, which also skips the VAE."""


class Recording:
    """Of one call. What goes wrong in here is held back until the end, so the image is made.

    With `stop_after`, sampling ends after that many calls or the window, and there is no output.
    Traffic's model goes into `catalogues`; if that is empty, the images are only counted. Without
    `tensors`, it keeps no trajectory.
    """

    def __init__(
        self,
        pipe: Any,
        *,
        stop_after: int | None = None,
        catalogues: Sequence[Catalogue] | None = None,
        tensors: bool = True,
        blanks: Collection[str] = (),
    ) -> None:
        self._pipe, self._stop_after, self._blanks = pipe, stop_after, blanks
        self._catalogues, self._keeps_tensors = catalogues, tensors
        # Looked up per call, since a server may swap it.
        self.scheduler: Any = getattr(pipe, "scheduler", None)
        self.call: PipelineCall | None = None
        self.has_denoised = self.has_inner_call = self.has_returned = False
        self._shape: Sequence[int] = ()
        self._wanted = LIMITS.calls if tensors else 1
        # The first costs the whole log, and the second only its trajectory.
        self._failure: Exception | None = None
        self._flaw: Exception | None = None
        # Per call: prediction, sample and timestep.
        self._tensors: list[Any] = []
        # The scheduler's place in its lists after each call.
        self._indices: list[int | None] = []

    @property
    def is_request(self) -> bool:
        """Not if it failed before the model drew anything, or if another pipeline's call did."""
        return self.has_denoised or (self.has_returned and not self.has_inner_call)

    @property
    def images(self) -> int:
        return self._shape[0] if self._shape else self.call.images if self.call else 1

    def run(self, function: Callable[..., Any], args: Sequence[Any], kwargs: Any) -> Any:
        """`function` is the pipeline's `__call__`."""
        pipe = self._pipe
        try:
            signature = signature_of(function)
            self.call = PipelineCall(pipe, args, kwargs, signature=signature, blanks=self._blanks)
            self._identify(self.call)
            if callback := kwargs.get(_CALLBACK):
                kwargs = kwargs | {_CALLBACK: self._watched(callback, self.call)}
        except Exception as error:
            self._failure = error.with_traceback(None)
        token = _current.set(self)
        try:
            with self._intercepting(), suppress(_Enough):
                output = function(pipe, *args, **kwargs)
                self.has_returned = True
                return output
        finally:
            _current.reset(token)

    def finish(self) -> Recorded:
        """Raises if the prompt or the model is unknown."""
        if self._failure:
            raise self._failure
        if self.call is None or not self.call.is_known:
            raise InputError(f"{type(self._pipe).__name__} was called without `prompt`")
        shape, trajectories = tuple(self._shape[1:]), None
        with self._holding_back():
            if self._keeps_tensors and not self._flaw:
                trajectories = self._trajectories()
        # Not the library's `dtype`, which walks every layer.
        weights = (next(each.parameters()) for each in denoisers(self._pipe))
        dtypes = [str(each.dtype).removeprefix("torch.") for each in weights]
        outline = profile_without_calls(
            shape=shape or (1,),
            dtype=next((each for each in dtypes if each in ITEM_BYTES), "float32"),
            sampler=self.call.sampler(self.scheduler, shape),
        )
        prompts, seeds = self.call.prompts(self.images), self.call.seeds(self.images)
        return Recorded(self._digest, outline, prompts, seeds, trajectories)

    def whole_entries(self) -> list[Entry]:
        """Raises if there is no trajectory."""
        recorded = self.finish()
        if self._flaw:
            raise self._flaw
        return recorded.whole_entries()

    def after_set_timesteps(self) -> None:
        # Read before the loop, inside which it would wait for the device. An img2img run starts
        # later and needs fewer calls; the surplus is cut afterwards.
        if not self._keeps_tensors:
            return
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
        if self._stop_after and (self._failure or self._flaw or len(self._indices) == self._wanted):
            raise _Enough
        return result

    def _identify(self, call: PipelineCall) -> None:
        if self._catalogues is None:
            self._digest = model_digest_later(self._pipe)
        elif remembered := [each.remember(self._pipe) for each in self._catalogues]:
            self._digest = lambda: [record_model() for record_model in remembered].pop()
            if scales := remembered[0].scales:
                call.extras["lora_scales"] = [scales[name] for name in sorted(scales)]

    def _keep(self, model_output: Any, timestep: Any, sample: Any, **_: object) -> None:
        self.has_denoised, self._shape = True, sample.shape
        if model_output.shape != sample.shape:
            model_output = model_output[:, : sample.shape[1]]  # the rest is learned variance
        if self._keeps_tensors and not (self._failure or self._flaw):
            # Copies, since buffers may be reused. They stay on the device, so nothing waits.
            self._tensors += (model_output.clone(), sample.clone(), timestep)

    def _trajectories(self) -> Trajectories:
        if not self._indices:
            raise InputError(f"{type(self._pipe).__name__} never called its scheduler")
        stopped = not self.has_returned or vars(self._pipe).get("_interrupt")
        if stopped and len(self._indices) < self._wanted:
            raise InputError("the run was cancelled during the logged steps")
        tensors = [torch.as_tensor(each) for each in self._tensors]
        indices = [following - 1 if following else None for following in self._indices]
        return Trajectories(tensors, indices, self.scheduler)

    def _watched(self, callback: Any, call: PipelineCall) -> Any:
        """Most callbacks report progress. One that steers the run changes its profile."""
        if hasattr(callback, "tensor_inputs"):
            # Pipelines know diffusers' own by their class, and all of those steer.
            call.extras["callback"] = []
            return callback

        def watched(pipe: Any, step: Any, timestep: Any, tensors: Any) -> Any:
            # Held, so that no other tensor can take the identity of one.
            given = dict(tensors)
            before = _steering(pipe, given)
            result = callback(pipe, step, timestep, tensors)
            after = _steering(pipe, given | result if isinstance(result, dict) else given)
            if len(self._indices) < self._wanted and before != after[: len(before)]:
                call.extras["callback"] = []
            return result

        return watched

    @contextmanager
    def _intercepting(self) -> Iterator[None]:
        with ExitStack() as stack:
            with self._holding_back():
                schedule.require_supported(self.scheduler)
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
        self._flaw = self._flaw or error.with_traceback(None)
        self._tensors.clear()


def record(
    pipe: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    stop_after: int | None = None,
    blanks: Collection[str] = (),
) -> tuple[Any, list[Entry]]:
    """Calls the pipeline, and returns its output and a log for each image. It is no traffic."""
    recording = Recording(pipe, stop_after=stop_after, blanks=blanks)
    with not_traffic():
        output = recording.run(type(pipe).__call__, args, dict(kwargs))
    return output, recording.whole_entries()


# Per thread, so that a server's requests do not mix.
_current: ContextVar[Recording | None] = ContextVar("recording", default=None)
current_recording = _current.get


def _steering(pipe: Any, tensors: Mapping[str, Any]) -> list[object]:
    """What a callback can change, told without reading a tensor."""
    counted = [each for each in tensors.values() if torch.is_tensor(each)]
    versions = [0 if each.is_inference() else each._version for each in counted]
    return [id(vars(pipe).get("_guidance_scale")), *zip(map(id, counted), versions, strict=True)]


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
