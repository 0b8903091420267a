"""Remembers which traffic an auditor has been shown, so that none falls between two audits."""

import secrets
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from provider_client.spool.names import prefix, stamp_now, stamps_of
from sentinel_core.documents.request import Period
from sentinel_core.encoding import Record, decode, encode
from sentinel_core.errors import InputError
from sentinel_core.files import write_atomically


class _Mark(Record, frozen=True):
    period: Period
    names: list[str]


def within(period: Period, names: Iterable[str]) -> set[str]:
    since, until = map(prefix, stamps_of(period))
    return {name for name in names if since <= name < until}


def mark(folder: Path, period: Period, names: Iterable[str]) -> Path:
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    path = folder / f"{secrets.token_hex(8)}.json"
    write_atomically(path, [encode(_Mark(period, sorted(names)))], private=True)
    return path


def strays(folder: Path, names: Collection[str]) -> set[str]:
    """Those that no period will bring up: theirs was audited without them, or is yet to come."""
    periods, seen = [], set[str]()
    for path in folder.glob("*.json"):
        with suppress(FileNotFoundError):
            try:
                earlier = decode(path.read_bytes(), _Mark, str(path))
            except InputError as error:
                raise InputError(f"{error}; remove that file to go on") from None
            periods.append(earlier.period)
            seen.update(earlier.names)
    unseen, now = set(names) - seen, prefix(stamp_now() + 1)
    ahead = {name for name in unseen if name >= now}
    return ahead.union(*(within(period, unseen) for period in periods))
