"""Sends the calls of a pipeline to the spools that capture it."""

import random
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakSet

from provider_client.diffusion.recorder import Recording
from provider_client.spool.writer import SpoolWriter, Tally
from sentinel_diffusion import schedule
from sentinel_diffusion.digest import model_digest
from sentinel_diffusion.interception import intercepted


@dataclass(frozen=True)
class _Tap:
    writer: SpoolWriter
    rate: float


class _Taps(list[_Tap]):
    """Shared with any copy of the pipeline made inside the block, which is thus captured too."""

    def __deepcopy__(self, memo: object) -> "_Taps":
        return self


_lock = threading.Lock()
_writers: WeakSet[SpoolWriter] = WeakSet()
# Users cannot foresee it, and it leaves the server's own seeded generators alone.
_chance = random.SystemRandom()


@contextmanager
def capturing(pipe: Any, writer: SpoolWriter, rate: float) -> Iterator[Tally]:
    # Fail here, before a user waits for an image.
    schedule.require_supported(pipe.scheduler)
    model_digest(pipe)
    tap = _Tap(writer, rate)
    with _lock:
        taps = vars(pipe).setdefault("_sentinel_taps", _Taps())
        taps.append(tap)
        _writers.add(writer)
    try:
        with intercepted(pipe, __call__=_call):
            yield writer.tally
    finally:
        with _lock:
            taps.remove(tap)
            if not taps:
                vars(pipe).pop("_sentinel_taps", None)
            # Where blocks overlap, a call in this one may have gone to another's writer.
            involved = [each for each in _writers if each.spool.folder == writer.spool.folder]
        for each in involved:
            each.flush()


def _call(original: Callable[..., Any], pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
    taps = {tap.writer.spool.folder: tap for tap in list(vars(pipe).get("_sentinel_taps", ()))}
    writers = [tap.writer for tap in taps.values() if _chance.random() < tap.rate]
    if not writers:
        return original(pipe, *args, **kwargs)
    recording = Recording(pipe)
    output = recording.run(args, kwargs)
    try:
        recorded = recording.finish()
    except Exception as error:
        for writer in writers:
            writer.lose(recording.images, error)
    else:
        for writer in writers:
            writer.put(recorded)
    return output
