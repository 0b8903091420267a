"""Names of traffic files. Each starts with a stamp: its time, in microseconds since 1970."""

import secrets
import time
from datetime import UTC, datetime, timedelta

from sentinel_core.documents.request import Period

SECOND = 1_000_000
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MICROSECOND = timedelta(microseconds=1)


def stamp_now() -> int:
    return max(0, time.time_ns() // 1000)


def stamps_of(period: Period) -> tuple[int, int]:
    since, until = (
        max(0, (each - _EPOCH) // _MICROSECOND) for each in (period.since, period.until)
    )
    return since, until


def period_of(since: int, until: int) -> Period:
    return Period(_EPOCH + since * _MICROSECOND, _EPOCH + until * _MICROSECOND)


def prefix(stamp: int) -> str:
    """Sorts before the names of that time and later, and after all earlier ones."""
    return f"{stamp:018d}"


def name_at(stamp: int, suffix: str = "") -> str:
    return f"{prefix(stamp)}-{suffix or secrets.token_hex(6)}.log"
