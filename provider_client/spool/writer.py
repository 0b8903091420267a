"""Writes a live server's logs on a thread of its own, so that no image waits for the disk."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from provider_client.spool.store import Entry, Spool
from sentinel_core.errors import InputError
from sentinel_core.limits import MIB

if TYPE_CHECKING:
    from torch import Tensor

logger = logging.getLogger("provider_client")
# Past the queue's limit, this much more may wait as prompts alone.
_PROMPT_ROOM = 64 * MIB


class Batch(Protocol):
    """The logs of one pipeline call, before the work of putting them together."""

    @property
    def images(self) -> int: ...

    @property
    def size(self) -> int: ...

    def entries(self) -> Sequence[Entry]: ...

    def prompts_only(self) -> "Batch": ...


@dataclass
class Tally:
    """Images so far. A `logged` one has its prompt on disk; a `lost` one shows as unchecked."""

    logged: int = 0
    lost: int = 0


class SpoolWriter:
    """Its thread runs only while there is work, and is no daemon, so the process waits for it."""

    _bytes: int
    _largest: int
    _idle: threading.Event

    def __init__(
        self, spool: Spool, max_bytes: float, rate: float = 1.0, *, paced: bool = False
    ) -> None:
        self.spool, self.rate, self.tally = spool, rate, Tally()
        self._max_bytes, self._paced = max_bytes, paced
        self._start_afresh()

    def put(self, batch: Batch) -> None:
        paths = self.spool.announce(batch.images, self.rate)
        # A lone batch always fits, or large ones would never be logged.
        if self._bytes and self._bytes + batch.size > self._max_bytes:
            batch = batch.prompts_only()
            if self._bytes + batch.size > max(self._max_bytes, self._largest) + _PROMPT_ROOM:
                return self._lose(paths, "the queue has reached its `queue_mib`")
        return self.later(partial(self._write, batch, paths), batch.size)

    def lose(self, images: int, error: Exception) -> None:
        self._lose(self.spool.announce(images, self.rate), _in_words(error))

    def pass_over(self, images: int) -> None:
        self.spool.journal.note(passed_over=images, rate=self.rate)

    def later(self, job: Callable[[], None], size: int = 0) -> None:
        """Runs the job on the writer's thread, after those before it."""
        with self._lock():
            self._queue.append((job, size))
            self._bytes += size
            self._largest = max(self._largest, size)
            if not self._idle.is_set():
                return
            self._idle.clear()
        try:
            threading.Thread(target=self._work, name="sentinel-capture", daemon=False).start()
        except RuntimeError:
            # The interpreter is shutting down, or the system has no thread to spare.
            self._work()

    def flush(self) -> None:
        with self._lock():
            idle = self._idle
        idle.wait()

    def _start_afresh(self) -> None:
        self._guard = threading.Lock()
        self._queue: deque[tuple[Callable[[], None], int]] = deque()
        self._bytes = self._largest = 0
        self._idle = threading.Event()
        self._idle.set()
        self._process = os.getpid()

    def _lock(self) -> threading.Lock:
        # A forked worker has no thread, and its parent's backlog is not its own.
        if self._process != os.getpid():
            self._start_afresh()
        return self._guard

    def _work(self) -> None:
        size = 0
        while True:
            with self._lock():
                self._bytes -= size
                if not self._queue:
                    self._idle.set()
                    return
                job, size = self._queue.popleft()
            try:
                job()
            except Exception:
                logger.exception("capture met a fault")

    def _write(self, batch: Batch, paths: Sequence[Path]) -> None:
        written = 0
        try:
            for path, entry in zip(paths, batch.entries(), strict=True):
                self.spool.add_captured(path, entry, paced=self._paced)
                written += 1
        except Exception as error:
            self._lose(paths[written:], _in_words(error))
        with self._lock():
            self.tally.logged += written

    def _lose(self, paths: Sequence[Path], cause: str) -> None:
        with self._lock():
            self.tally.lost += len(paths)
        self.later(partial(self._mark_gaps, paths, cause))

    def _mark_gaps(self, paths: Sequence[Path], cause: str) -> None:
        logger.error("a log is lost and will show as unchecked: %s", cause)
        with suppress(OSError):
            for path in paths:
                self.spool.add_gap(path)


def _in_words(error: Exception) -> str:
    return str(error) or type(error).__name__


def capture(
    pipe: Any,
    spool: Spool,
    *,
    rate: float = 1.0,
    trajectories: float | None = None,
    queue_mib: float = 512,
) -> AbstractContextManager[Tally]:
    """Logs the images that a diffusers pipeline's denoiser makes inside the block, on any thread.

    The images are bit for bit what they would be without it, whatever goes wrong in here. Each
    call is logged with the chance `rate`, and a logged one keeps its trajectory, besides its
    prompt, with the chance `trajectories`: by default, as many as let the spool's cap last for its
    retention. Up to `queue_mib` of logs wait in memory for the disk, and the end of the block or of
    the process waits for them.
    """
    from provider_client.diffusion.recording.live import capturing

    if not (0 < rate <= 1 and queue_mib > 0):
        raise InputError("`rate` must be above 0 and at most 1, and `queue_mib` above 0")
    if trajectories is not None and not 0 <= trajectories <= 1:
        raise InputError("`trajectories` must be a share from 0 to 1")
    writer = SpoolWriter(spool, queue_mib * MIB, rate, paced=trajectories is None)
    return capturing(pipe, writer, 1 if trajectories is None else trajectories)


def attach_text(embeddings: "Tensor", text: str | Sequence[str]) -> "Tensor":
    """Tells capture which text prompt embeddings stand for, and gives them back as they are.

    `text` is one for all rows, or one for each. It works for negative embeddings too.
    """
    from provider_client.diffusion.embeddings import remember_texts

    remember_texts(embeddings, {"prompt": text})
    return embeddings
