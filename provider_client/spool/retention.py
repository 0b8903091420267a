"""Keeps the spool from filling a server's disk, and from keeping prompts for ever.

Traffic that it takes away leaves an empty file, which an audit reports as unchecked.
"""

import logging
import math
import os
import random
import shutil
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from provider_client.spool.clock import SpoolClock
from sentinel_core.encoding import Record
from sentinel_core.errors import InputError
from sentinel_core.limits import GIB

logger = logging.getLogger("provider_client")
_DAY = 86_400
_SWEEP_SECONDS = 300
# A sweep of a large spool is slow, so sweeps get at most this share of a server's time.
_SWEEP_SHARE = 0.01
# How long it stays known that an image was served, after its log has expired.
_GAP_DAYS = 365
# The rest of the cap is left for prompts, which take a thousandth of the space.
_TRAJECTORY_SHARE = 0.95
# Once the spool holds the first share of its cap, trajectories get the second for each retention.
_UNPACED_SHARE, _PACED_SHARE = 0.1, 0.5
_chance = random.SystemRandom()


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

    def __init__(
        self,
        folder: Path,
        bounds: Bounds,
        clock: SpoolClock,
        drop_trajectory: Callable[[Path], None],
    ) -> None:
        self._folder, self._clock = folder, clock
        self._drop_trajectory = drop_trajectory
        self.days = bounds.retention_days
        self.days = bounds.retention_days
        self._cap = bounds.max_gib * GIB
        self._used = self._files_today = 0
        self._next_sweep = -math.inf

    def keeps_pace(self, size: int) -> bool:
        """Whether to keep a trajectory, by a chance that makes the cap last for the retention."""
        self.sweep_if_due()
        if self._used < self._cap * _UNPACED_SHARE:
            return True
        daily = self._cap * _PACED_SHARE / max(self.days, 1)
        return _chance.random() * (self._files_today + 1) * size < daily

    def reserve(self, size: int, *, trajectory: bool) -> bool:
        """Takes room for a new file, if there is any."""
        # No lock: a server that forked during a sweep would leave it locked in the worker.
        self.sweep_if_due()
        if self._used + size > self._cap * (_TRAJECTORY_SHARE if trajectory else 1):
            return False
        self._used += size
        self._files_today += 1
        return True

    def sweep_if_due(self) -> None:
        if time.monotonic() > self._next_sweep:
            self.sweep()

    def sweep(self) -> None:
        """Applies the retention and the cap. It reads no log, unless the spool is over its cap."""
        began = time.monotonic()
        self._next_sweep = began + _SWEEP_SECONDS
        self._clock.save()
        try:
            self.expire_requests()
            for pattern in ("journal/*", "audited/*/*", "clock/*"):
                for path, status in self._files(pattern):
                    if self._days_overdue(status) > _GAP_DAYS:
                        path.unlink(missing_ok=True)
            self._sweep_traffic()
        except OSError as error:
            logger.warning("cannot remove old logs from %s: %s", self._folder, error.strerror)
        self._next_sweep = max(self._next_sweep, began + (time.monotonic() - began) / _SWEEP_SHARE)

    def expire_requests(self) -> None:
        """Removes what was made or noted for requests that nothing has added to for too long."""
        for folder, status in [*self._files("requests/*"), *self._files("runs/*")]:
            if self._days_overdue(status) > 0:
                shutil.rmtree(folder, ignore_errors=True)

    def _sweep_traffic(self) -> None:
        kept = []
        for path, status in [*self._files("traffic/*"), *self._files("embeddings/*")]:
            overdue = self._days_overdue(status)
            if overdue > _GAP_DAYS:
                path.unlink(missing_ok=True)
            elif status.st_size and overdue > 0:
                self._shrink(path, status, _empty)
            elif status.st_size:
                kept.append((path, status))
        self._used = sum(status.st_size for _, status in kept)
        yesterday = self._clock.now() - _DAY
        self._files_today = sum(status.st_mtime > yesterday for _, status in kept)
        kept.sort(key=lambda each: each[1].st_mtime)
        # The cap was lowered, or files were copied in. Prompts go last, since they can be rerun.
        for shrink in (self._drop_trajectory, _empty):
            for path, status in kept:
                if self._used <= self._cap:
                    return
                self._used -= self._shrink(path, status, shrink)

    def _shrink(self, path: Path, status: os.stat_result, shrink: Callable[[Path], None]) -> int:
        """Keeps the file's age, and gives the bytes saved."""
        before = _size(path)
        # Another process may have removed it.
        with suppress(FileNotFoundError):
            shrink(path)
            os.utime(path, (status.st_atime, status.st_mtime))
        return before - _size(path)

    def _files(self, pattern: str) -> list[tuple[Path, os.stat_result]]:
        found = []
        for path in self._folder.glob(pattern):
            with suppress(FileNotFoundError):
                found.append((path, path.stat()))
        return found

    def _days_overdue(self, status: os.stat_result) -> float:
        return (self._clock.now() - status.st_mtime) / _DAY - self.days


def _empty(path: Path) -> None:
    if path.suffix == ".log":
        os.truncate(path, 0)
    else:
        path.unlink()


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
