"""How much of each day's traffic the audits in a ledger have checked."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from itertools import pairwise
from typing import NamedTuple

from auditor_client.standing import Standing, State

DAYS = 365
_DAY = timedelta(days=1)
# A day takes the first of these states that one of its audits has.
_DAY_STATES: tuple[State, ...] = (
    "suspect",
    "conflict",
    "disproved",
    "closed",
    "overdue",
    "declined",
    "incomplete",
    "clean",
    "open",
)
_VOID = ("conflict", "disproved")


@dataclass(frozen=True)
class Day:
    """One day in UTC. `state` is None if no request asked for its traffic.

    `coverage` is that of the best audit of each moment, averaged over the day. A moment without
    an audit counts as 0, unless it lies before the provider's first period or after its last.
    """

    day: date
    coverage: float
    state: State | None


class _Span(NamedTuple):
    since: datetime
    until: datetime
    coverage: float
    standing: Standing


def daily_coverage(standings: Sequence[Standing], now: datetime, *, simulated: bool) -> list[Day]:
    """Of one provider, from its first period to now, for at most `DAYS` days.

    Unless the policy is `simulated`, a simulated audit counts for nothing.
    """
    spans = _spans(standings, simulated)
    if not spans:
        return []
    start, end = min(each.since for each in spans), max(each.until for each in spans)
    today = now.astimezone(UTC).date()
    first = max(start.astimezone(UTC).date(), today - (DAYS - 1) * _DAY)
    days = [first + number * _DAY for number in range((today - first).days + 1)]
    by_day = defaultdict(list)
    for each in spans:
        since, until = (moment.astimezone(UTC).date() for moment in (each.since, each.until))
        for day in days[max(0, (since - first).days) : max(0, (until - first).days + 1)]:
            by_day[day].append(each)
    return [_day(day, by_day[day], start, end) for day in days]


def _spans(standings: Sequence[Standing], simulated: bool) -> list[_Span]:
    spans = []
    for each in standings:
        counts = each.state != "withdrawn" and (simulated or not each.simulated)
        if not (each.kind == "traffic" and each.since and each.until and counts):
            continue
        since = each.since
        if since.year == 1970:
            # The period starts at the first capture, whose time the auditor does not know.
            since = min(standings[0].issued, each.until - _DAY)
        coverage = 0 if each.state in _VOID else each.coverage or 0
        spans.append(_Span(since, each.until, coverage, each))
    return spans


def _day(day: date, spans: Sequence[_Span], start: datetime, end: datetime) -> Day:
    midnight = datetime.combine(day, time(), UTC)
    begins, ends = max(midnight, start), min(midnight + _DAY, end)
    spans = [each for each in spans if each.since < ends and begins < each.until]
    if not spans:
        return Day(day, 0, None)
    edges = {min(max(edge, begins), ends) for each in spans for edge in (each.since, each.until)}
    checked = sum(
        (b - a) / (ends - begins) * max(_coverages(spans, a), default=0)
        for a, b in pairwise(sorted(edges))
    )
    states = (each.standing for each in spans)
    # A finding stays on its day. Any other trouble gives way to the audit that made it good.
    urgent = min(states, key=lambda s: (s.settled and not s.faults, _DAY_STATES.index(s.state)))
    state = "closed" if urgent.settled and urgent.faults else urgent.state
    return Day(day, round(checked, 6), state)


def _coverages(spans: Sequence[_Span], moment: datetime) -> list[float]:
    return [each.coverage for each in spans if each.since <= moment < each.until]
