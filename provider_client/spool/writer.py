"""Writes a live server's logs on a thread of its own, so that no image waits for the disk."""

import logging
import os
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from typing import Any, Protocol

from provider_client.spool.store import Entry, Spool
from sentinel_core.errors import InputError
from sentinel_core.limits import MIB

logger = logging.getLogger("provider_client")


class Batch(Protocol):
    """The logs of one pipeline call, before the work of putting them together."""

    @property
    def images(self) -> int: ...

    @property
    def size(self) -> int: ...

    def entries(self) -> Sequence[Entry]: ...


@dataclass
class Tally:
    """Images so far. Each one that was `lost` shows as unchecked in an audit."""

    logged: int = 0
    lost: int = 0


class SpoolWriter:
    """Its thread runs only while there is work, and is no daemon, so the process waits for it."""

    def __init__(self, spool: Spool, max_bytes: float) -> None:
        self.spool, self.tally = spool, Tally()
        self._max_bytes = max_bytes
        self._start_afresh()

    def put(self, batch: Batch) -> None:
        with self._lock():
            # A lone batch always fits, or large ones would never be logged.
            if self._queue and self._bytes + batch.size > self._max_bytes:
                self._note_loss(batch.images, "the queue has reached its `queue_mib`")
            else:
                self._queue.append(batch)
                self._bytes += batch.size
        self._wake()

    def lose(self, images: int, error: Exception) -> None:
        with self._lock():
            self._note_loss(images, _in_words(error))
        self._wake()

    def flush(self) -> None:
        self._wake()
        self._idle.wait()
        if self._gaps:
            logger.error("the spool takes no file, so no audit will show %d lost logs", self._gaps)

    def _start_afresh(self) -> None:
        self._guard = threading.Lock()
        self._queue: deque[Batch] = deque()
        self._bytes = self._gaps = 0
        self._cause = ""
        self._idle = threading.Event()
        self._idle.set()
        self._process = os.getpid()

    def _lock(self) -> threading.Lock:
        # A forked worker has no thread, and its parent's backlog is not its own.
        if self._process != os.getpid():
            self._start_afresh()
        return self._guard

    def _note_loss(self, images: int, cause: str) -> None:
        self.tally.lost += images
        self._gaps += images
        self._cause = cause

    def _wake(self) -> None:
        with self._lock():
            if not self._idle.is_set() or not (self._queue or self._gaps):
                return
            self._idle.clear()
        try:
            threading.Thread(target=self._work, name="sentinel-capture", daemon=False).start()
        except RuntimeError:
            # The interpreter is shutting down, or the system has no thread to spare.
            self._work()

    def _work(self) -> None:
        while True:
            self._mark_gaps()
            with self._lock():
                if not self._queue and not self._cause:
                    self._idle.set()
                    return
                batch = self._queue[0] if self._queue else None
            if batch:
                self._write(batch)

    def _write(self, batch: Batch) -> None:
        written, cause = 0, ""
        try:
            for entry in batch.entries():
                if not entry.label.profile.has_window:
                    logger.warning("this run has no step in the window, and will show as unchecked")
                self.spool.add_captured(entry)
                written += 1
        except Exception as error:
            cause = _in_words(error)
        with self._lock():
            self._bytes -= self._queue.popleft().size
            self.tally.logged += written
            if cause:
                self._note_loss(batch.images - written, cause)

    def _mark_gaps(self) -> None:
        with self._lock():
            cause, self._cause, gaps = self._cause, "", self._gaps
        if cause:
            logger.error("a log is lost and will show as unchecked: %s", cause)
        # A disk too full even for this gets the rest with a later call.
        with suppress(OSError):
            for _ in range(gaps):
                self.spool.add_gap()
                with self._lock():
                    self._gaps -= 1


def _in_words(error: Exception) -> str:
    return str(error) or type(error).__name__


def capture(
    pipe: Any, spool: Spool, *, rate: float = 1.0, queue_mib: float = 512
) -> AbstractContextManager[Tally]:
    """Logs the images that a diffusers pipeline makes inside the block, on any thread.

    The images are bit for bit what they would be without it, whatever goes wrong in here. Each
    call is logged with the chance `rate`. Up to `queue_mib` of logs wait in memory for the disk,
    and the end of the block or of the process waits for them.
    """
    from provider_client.diffusion.live import capturing

    if not (0 < rate <= 1 and queue_mib > 0):
        raise InputError("`rate` must be above 0 and at most 1, and `queue_mib` above 0")
    return capturing(pipe, SpoolWriter(spool, queue_mib * MIB), rate)
