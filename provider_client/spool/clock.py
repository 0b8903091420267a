"""The time by which a spool's files age. A wrong system clock cannot hurry it."""

import logging
import os
import socket
import time
from contextlib import suppress
from pathlib import Path

from sentinel_core.encoding import Record, decode, encode, sha256
from sentinel_core.errors import InputError
from sentinel_core.files import write_atomically

logger = logging.getLogger("provider_client")
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_NOTICEABLE_SECONDS = 86_400


class _Reading(Record, frozen=True):
    """Three clocks at one moment, in seconds."""

    spool: float
    system: float
    uptime: float


class SpoolClock:
    """Runs with the machine's uptime, which nobody sets.

    Each boot of each machine keeps a reading in `clock/`. A new boot goes on from the latest one,
    by as much time as both the system's clock and its uptime vouch for.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        boot = _BOOT_ID.read_text() if _BOOT_ID.exists() else socket.gethostname()
        self._path = folder / "clock" / f"{sha256(boot.encode())[:16]}.json"
        own = _read(self._path)
        if own and own.uptime <= _uptime():
            self._offset = own.spool - own.uptime
        else:
            self._offset = self._resumed() - _uptime()
            self.save()

    def now(self) -> float:
        return self._offset + _uptime()

    def date(self, file: Path | int) -> None:
        """Makes a file or folder age from now."""
        # Only its owner may. Anyone else's change has set the system's time.
        with suppress(PermissionError):
            os.utime(file, (self.now(),) * 2)

    def save(self) -> None:
        reading = _Reading(self.now(), time.time(), _uptime())
        with suppress(OSError):
            write_atomically(self._path, [encode(reading)], durable=False)

    def _resumed(self) -> float:
        readings = filter(None, map(_read, self._folder.glob("clock/*.json")))
        created = (self._folder / "spool.json").stat().st_mtime
        traffic = self._folder / "traffic"
        written = max(created, traffic.stat().st_mtime if traffic.exists() else 0)
        last = max(readings, key=lambda each: each.spool, default=_Reading(written, written, 0))
        claimed = max(0, time.time() - last.system)
        if (doubted := claimed - _uptime()) > _NOTICEABLE_SECONDS:
            logger.info("%.0f days before this boot do not count as retention", doubted / 86_400)
        return last.spool + min(claimed, _uptime())


def _uptime() -> float:
    return time.clock_gettime(getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC))


def _read(path: Path) -> _Reading | None:
    try:
        return decode(path.read_bytes(), _Reading, str(path))
    except (OSError, InputError):
        return None
