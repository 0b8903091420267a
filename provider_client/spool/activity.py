"""How much of a period's traffic the spool has seen."""

from collections.abc import Iterable, Sequence

from provider_client.spool.file import Label
from provider_client.spool.journal import Line
from provider_client.spool.names import SECOND, period_of, stamps_of
from sentinel_core.documents.request import Period
from sentinel_core.encoding import Record

_INTERVALS_LISTED = 100
# Spans meet only roughly, since two clocks measure them.
_SHORTEST_INTERVAL = SECOND // 10


class Activity(Record, frozen=True, kw_only=True):
    """Counts are of images. Those that are `logged` have a prompt, and some a trajectory too."""

    served: int
    logged: int
    trajectories: int
    # The lowest `rate` of any capture in the period. `served` includes what it passed over.
    rate: float
    # The longest intervals in which nothing was capturing, in order, and the length of them all.
    idle: tuple[Period, ...]
    idle_seconds: float


def activity_of(period: Period, labels: Iterable[Label | None], lines: Iterable[Line]) -> Activity:
    since, until = stamps_of(period)
    inside = [line for line in lines if line.until >= since and line.since < until]
    windows = [label and label.profile.has_window for label in labels]
    idle = _uncovered(since, until, inside)
    longest = sorted(idle, key=lambda each: each[0] - each[1])[:_INTERVALS_LISTED]
    return Activity(
        served=len(windows) + sum(line.passed_over for line in inside if line.until < until),
        logged=len(windows) - windows.count(None),
        trajectories=windows.count(True),
        rate=min((line.rate for line in inside), default=1.0),
        idle=tuple(period_of(*each) for each in sorted(longest)),
        idle_seconds=sum(end - start for start, end in idle) / SECOND,
    )


def _uncovered(since: int, until: int, lines: Sequence[Line]) -> list[tuple[int, int]]:
    intervals, reached = [], since
    for start, end in [*sorted((line.since, line.until) for line in lines), (until, until)]:
        if start - reached >= _SHORTEST_INTERVAL:
            intervals.append((reached, start))
        reached = max(reached, end)
    return intervals
