"""Keeps the spool from filling a server's disk.

Traffic that it takes away leaves an empty file, which an audit reports as unchecked.
"""

import errno
import math
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from sentinel_core.encoding import Record
from sentinel_core.errors import InputError
from sentinel_core.limits import GIB

_DAY = 86_400
_SWEEP_SECONDS = 300
_GAP_DAYS = 365


class Bounds(Record, frozen=True):
    max_gib: float = 100
    retention_days: float = 30

    def __post_init__(self) -> None:
        if not (0 < self.max_gib < math.inf and 0 < self.retention_days < math.inf):
            raise InputError("a spool's `max_gib` and `retention_days` must be finite and above 0")

    def changed(self, max_gib: float | None, retention_days: float | None) -> "Bounds":
        return Bounds(
            self.max_gib if max_gib is None else max_gib,
            self.retention_days if retention_days is None else retention_days,
        )


class Retention:
    """Learns of other processes' files at each sweep, so together they may overshoot a little."""

    def __init__(self, folder: Path, bounds: Bounds) -> None:
        self._folder, self._bounds = folder, bounds
        self._used = 0
        self._swept = -math.inf

    def reserve(self, size: int) -> None:
        # No lock: a server that forked during a sweep would leave it locked in the worker.
        if time.monotonic() - self._swept > _SWEEP_SECONDS:
            self._used = self._sweep_traffic()
            self.expire_requests()
            self._swept = time.monotonic()
        if self._used + size > self._bounds.max_gib * GIB:
            raise OSError(errno.ENOSPC, "the spool has reached its `max_gib`")
        self._used += size

    def expire_requests(self) -> None:
        """Removes what was made or noted for requests that nothing has added to for too long."""
        for folder in [*self._folder.glob("requests/*"), *self._folder.glob("runs/*")]:
            # Another process may have removed it.
            with suppress(FileNotFoundError):
                if self._days_overdue(folder.stat()) > 0:
                    shutil.rmtree(folder, ignore_errors=True)

    def _sweep_traffic(self) -> int:
        used = 0
        for path in self._folder.glob("traffic/*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                overdue = self._days_overdue(status)
                if overdue > _GAP_DAYS:
                    path.unlink()
                elif overdue <= 0:
                    used += status.st_size
                elif status.st_size:
                    os.truncate(path, 0)
                    os.utime(path, (status.st_atime, status.st_mtime))
        return used

    def _days_overdue(self, status: os.stat_result) -> float:
        return (time.time() - status.st_mtime) / _DAY - self._bounds.retention_days
