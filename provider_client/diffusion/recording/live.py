"""Sends the calls of every pipeline around a denoiser to the spools that capture it."""

import inspect
import random
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

import torch
from diffusers import DiffusionPipeline

from provider_client.diffusion.embeddings import remember_encoded
from provider_client.diffusion.recording.call import is_text
from provider_client.diffusion.recording.loops import LoopCounter
from provider_client.diffusion.recording.recorder import Recording, current_recording
from provider_client.models.catalogue import Catalogue
from provider_client.spool.writer import SpoolWriter, Tally
from sentinel_core.errors import InputError
from sentinel_diffusion import schedule
from sentinel_diffusion.contents import uncompiled
from sentinel_diffusion.digest import model_digest
from sentinel_diffusion.extras import denoisers
from sentinel_diffusion.interception import ClassOverrides
from sentinel_diffusion.settings import call_signature, signature_of
from sentinel_diffusion.traffic import is_traffic

_TAPS = "_sentinel_taps"
_VIDEO_ARGUMENTS = {"num_frames", "num_videos_per_prompt", "video", "video_length"}


@dataclass(frozen=True, eq=False)
class _Tap:
    writer: SpoolWriter
    trajectories: float
    loops: LoopCounter
    catalogue: Catalogue


class _Taps(list[_Tap]):
    """Shared with any copy that is made inside the block, which is thus captured too."""

    def __deepcopy__(self, memo: object) -> "_Taps":
        return self

    def __reduce__(self) -> tuple[type["_Taps"], tuple[()]]:
        return _Taps, ()


_lock = threading.Lock()
_writers: WeakSet[SpoolWriter] = WeakSet()
_overrides = ClassOverrides()
# Users cannot foresee it, and it leaves the server's own seeded generators alone.
_chance = random.SystemRandom()


@contextmanager
def capturing(pipe: Any, writer: SpoolWriter, trajectories: float) -> Iterator[Tally]:
    # Fail here, before a user waits for an image.
    if _is_video(call_signature(pipe)):
        raise InputError(f"cannot capture {type(pipe).__name__}: video is not supported")
    schedule.require_supported(pipe.scheduler)
    model_digest(pipe)
    tap = _Tap(writer, trajectories, LoopCounter(writer), Catalogue(writer.spool.home))
    with writer.spool.journal.capturing(writer.rate), ExitStack() as stack:
        stack.callback(_flush, writer)
        stack.enter_context(_overrides.active())
        for holder in [pipe, *map(uncompiled, denoisers(pipe))]:
            stack.enter_context(_tapped(holder, tap))
        _overrides.cover_family(DiffusionPipeline, __call__=_call, encode_prompt=_encode_prompt)
        if not isinstance(pipe, DiffusionPipeline) and "prompt" in call_signature(pipe).parameters:
            _overrides.cover(type(pipe), __call__=_call)
        for denoiser in denoisers(pipe):
            for kind in {type(denoiser), type(uncompiled(denoiser))}:
                _overrides.cover(kind, __call__=_denoise)
        yield writer.tally


@contextmanager
def _tapped(holder: Any, tap: _Tap) -> Iterator[None]:
    with _lock:
        taps = vars(holder).setdefault(_TAPS, _Taps())
        taps.append(tap)
        _writers.add(tap.writer)
    try:
        yield
    finally:
        with _lock:
            taps.remove(tap)
            if not taps:
                vars(holder).pop(_TAPS, None)


def _flush(writer: SpoolWriter) -> None:
    # Where blocks overlap, a call in this one may have gone to another's writer.
    with _lock:
        involved = [each for each in _writers if each.spool.folder == writer.spool.folder]
    for each in involved:
        each.flush()


def _taps_on(holders: Iterable[Any]) -> list[_Tap]:
    """One for each spool. The last holder's latest block wins."""
    found = [tap for each in holders for tap in list(vars(each).get(_TAPS, ()))]
    return list({tap.writer.spool.folder: tap for tap in found}.values()) if is_traffic() else []


def _taps_of(pipe: Any) -> list[_Tap]:
    return _taps_on([*map(uncompiled, denoisers(pipe)), pipe])


def _call(original: Callable[..., Any], pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
    taps, outer, signature = _taps_of(pipe), current_recording(), signature_of(original)
    # A combined pipeline has the prompt, and its second stage has not.
    is_stage = (
        outer and outer.call and outer.call.has_prompt and "prompt" not in signature.parameters
    )
    if not taps or is_stage:
        return original(pipe, *args, **kwargs)
    if outer:
        outer.has_inner_call = True
    logging = [tap for tap in taps if _chance.random() < tap.writer.rate]
    keeping = [
        tap for tap in logging if tap.trajectories == 1 or _chance.random() < tap.trajectories
    ]
    tensors = bool(keeping) and not _is_video(signature)
    recording = Recording(pipe, catalogues=[tap.catalogue for tap in logging], tensors=tensors)
    try:
        return recording.run(original, args, kwargs)
    finally:
        if recording.is_request:
            _deliver(recording, taps, logging, keeping)


def _deliver(
    recording: Recording, taps: Sequence[_Tap], logging: Sequence[_Tap], keeping: Sequence[_Tap]
) -> None:
    for tap in set(taps) - set(logging):
        tap.writer.pass_over(recording.images)
    if not logging:
        return
    try:
        recorded = recording.finish()
    except Exception as error:
        for tap in logging:
            tap.writer.lose(recording.images, error)
    else:
        for tap in logging:
            tap.writer.put(recorded if tap in keeping else recorded.prompts_only())


def _denoise(original: Callable[..., Any], denoiser: Any, /, *args: Any, **kwargs: Any) -> Any:
    # The compiler leaves this out of a graph. The compiled module's own call comes by here too.
    if not torch.compiler.is_compiling():
        if recording := current_recording():
            recording.has_denoised = True
        else:
            for tap in _taps_on([uncompiled(denoiser)]):
                tap.loops.see(args, kwargs)
    return original(denoiser, *args, **kwargs)


def _encode_prompt(original: Callable[..., Any], pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
    outputs = original(pipe, *args, **kwargs)
    # Inside a call, only a subclass's own `__call__` could pass the embeddings on.
    recording = current_recording()
    if (recording is None or type(pipe).__module__.split(".")[0] != "diffusers") and _taps_of(pipe):
        # Without their text, the embeddings themselves are kept.
        with suppress(Exception):
            given = signature_of(original).bind(pipe, *args, **kwargs).arguments
            if given.get("prompt_embeds") is None:
                remember_encoded({k: v for k, v in given.items() if is_text(k, v)}, outputs)
    return outputs


def _is_video(signature: inspect.Signature) -> bool:
    return not _VIDEO_ARGUMENTS.isdisjoint(signature.parameters)
