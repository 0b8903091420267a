"""What was served, written down before any log is: no crash and no deleted file hides an image.

Each process appends lines of JSON to a file of its own in `journal/`, and holds a lock on it for
as long as it captures.
"""

import fcntl
import logging
import os
import secrets
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from provider_client.spool.clock import SpoolClock
from provider_client.spool.names import SECOND, prefix, stamp_now
from sentinel_core.encoding import Record, encode
from sentinel_core.errors import InputError

logger = logging.getLogger("provider_client")
HEARTBEAT_SECONDS = 30
_FILE_SECONDS = 86_400


class Line(Record, frozen=True, omit_defaults=True):
    """Capture was on from `since` to `until`, and then these images were served."""

    since: int
    until: int
    # Those that have, or should have, a file in `traffic/`.
    names: tuple[str, ...] = ()
    passed_over: int = 0
    rate: float = 1.0


class Journal:
    """One process's side. Lines that the disk refuses are kept, and go out with the next."""

    def __init__(self, folder: Path, clock: SpoolClock) -> None:
        self._folder, self._clock = folder, clock
        self._file: int | None = None
        self._blocks = 0
        self._last = self._opened = time.monotonic()
        self._start_afresh()

    @contextmanager
    def capturing(self, rate: float) -> Iterator[None]:
        """Refuses to start on a disk that could not show what is served."""
        with self._lock():
            try:
                file = self._current_file()
            except OSError as error:
                raise InputError(f"cannot write to {self._folder}: {error.strerror}") from None
            if not self._blocks:
                self._last = time.monotonic()
                _lock_shared(file)
            self._blocks += 1
        self.note(rate=rate)
        ended = threading.Event()
        beating = threading.Thread(target=self._beat, args=(ended, rate), daemon=True)
        # There may be no thread to spare. Each request is a sign of life too.
        with suppress(RuntimeError):
            beating.start()
        try:
            yield
        finally:
            ended.set()
            self.note(rate=rate)
            with self._lock():
                self._blocks -= 1
                if not self._blocks and self._file is not None:
                    with suppress(OSError):
                        fcntl.flock(self._file, fcntl.LOCK_UN)
                if unnoted := sum(len(line.names) for line in self._pending):
                    logger.error("the journal cannot be written, and lacks %d images", unnoted)

    def note(self, names: Sequence[str] = (), passed_over: int = 0, rate: float = 1.0) -> None:
        """One append to the system's cache, which outlives the process. It never raises."""
        with self._lock():
            now, moment = stamp_now(), time.monotonic()
            # By the monotonic clock, so that a jump of the system's is not taken for capture.
            lasted = int((moment - self._last) * SECOND) if self._blocks else 0
            self._last = moment
            self._pending.append(Line(now - lasted, now, tuple(names), passed_over, rate))
            with suppress(OSError):
                file = self._current_file()
                while self._pending:
                    # The line break comes first, to end a line that a full disk has torn.
                    data = b"\n" + encode(self._pending[0])
                    if os.write(file, data) < len(data):
                        break
                    del self._pending[0]
                self._clock.date(file)

    def _beat(self, ended: threading.Event, rate: float) -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            self.note(rate=rate)

    def _current_file(self) -> int:
        """A new one each day, so that old ones can expire, and if this one was deleted."""
        old = self._file
        is_there = old is not None and os.fstat(old).st_nlink > 0
        if old is not None and is_there and time.monotonic() - self._opened < _FILE_SECONDS:
            return old
        try:
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            path = self._folder / f"{prefix(stamp_now())}-{secrets.token_hex(6)}.jsonl"
            file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        except OSError:
            if old is not None and is_there:
                return old
            raise
        self._file, self._opened = file, time.monotonic()
        if self._blocks:
            _lock_shared(file)
        if old is not None:
            os.close(old)
        return file

    def _start_afresh(self) -> None:
        if self._file is not None:
            os.close(self._file)
        self._file, self._guard, self._process = None, threading.Lock(), os.getpid()
        self._pending: list[Line] = []

    def _lock(self) -> threading.Lock:
        # A forked worker needs a file of its own, and its parent's lock may be held for ever.
        if self._process != os.getpid():
            self._start_afresh()
        return self._guard


_journals: dict[Path, Journal] = {}


def journal_of(folder: Path, clock: SpoolClock) -> Journal:
    """One for the process, though a server may open the spool for each request."""
    return _journals.get(folder) or _journals.setdefault(folder, Journal(folder, clock))


def read_journal(folder: Path) -> Iterator[Line]:
    """Every process's lines. One that is still capturing counts until now."""
    decoder = msgspec.json.Decoder(Line)
    for path in folder.glob("*.jsonl"):
        with suppress(FileNotFoundError), path.open("rb") as file:
            last = None
            for data in file:
                with suppress(msgspec.DecodeError, UnicodeError):
                    last = decoder.decode(data)
                    yield last
            if last and _is_locked(file.fileno()):
                # A process whose heartbeats have stopped cannot write, whatever it serves.
                until = min(stamp_now(), last.until + 2 * HEARTBEAT_SECONDS * SECOND)
                yield Line(last.until, until, rate=last.rate)


def _lock_shared(file: int) -> None:
    # Without locks on this disk, the time since the last heartbeat shows as idle.
    with suppress(OSError):
        fcntl.flock(file, fcntl.LOCK_SH)


def _is_locked(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False
