"""The numbers behind the charts. Their size does not grow with an audit's."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import date
from itertools import groupby

from auditor_client.reports.daily import Day
from sentinel_core.documents.report import Audit, SampleResult

# From the most urgent down: the order of stacks, legends and lists.
MARKS = ("confirmed", "flagged", "unresolved", "awaited", "dismissed", "unchecked")
_COLUMNS = 100
_WINDOWS = 12


@dataclass(frozen=True)
class Column:
    first: int
    last: int
    counts: dict[str, int]

    @property
    def total(self) -> int:
        return sum(self.counts.values())


@dataclass(frozen=True)
class WindowBar:
    first_timestep: float
    last_timestep: float
    mark: str
    samples: int


@dataclass(frozen=True)
class Stretch:
    """Days in a row that look alike. `offset` counts the days from the chart's first."""

    offset: int
    days: Sequence[Day]


def mark_of(sample: SampleResult) -> str:
    return sample.confirmation or sample.status


def columns(audit: Audit) -> list[Column]:
    """Runs of samples, each with the number that are anything but clean.

    Where statuses are withheld, only the confirmed samples are at their true place.
    """
    shown = ("confirmed",) if audit.withheld else MARKS
    size = math.ceil(len(audit.samples) / _COLUMNS) or 1
    found = []
    for first in range(0, len(audit.samples), size):
        marks = Counter(map(mark_of, audit.samples[first : first + size]))
        counts = {mark: marks[mark] for mark in shown if marks[mark]}
        found.append(Column(first, first + marks.total() - 1, counts))
    return found


def window_bars(audit: Audit) -> list[WindowBar]:
    """The commonest windows of the most urgent flags, from the longest down."""
    counts = Counter(
        (sample.window.first_timestep, sample.window.last_timestep, mark_of(sample))
        for sample in audit.samples
        if sample.window and sample.status == "flagged"
    )
    bars = [WindowBar(*key, samples) for key, samples in counts.items()]
    bars.sort(key=lambda bar: (MARKS.index(bar.mark), -bar.samples))
    return sorted(bars[:_WINDOWS], key=lambda bar: (MARKS.index(bar.mark), bar.last_timestep))


def flags_by_urgency(audit: Audit) -> list[int]:
    return sorted(
        audit.positions("flagged"), key=lambda at: MARKS.index(mark_of(audit.samples[at]))
    )


def stretches(days: Sequence[Day], first: date) -> list[Stretch]:
    """The clean ones come first, so that a single bad day is drawn over them and stays in sight."""
    runs = [list(run) for _, run in groupby(days, lambda d: (d.state, round(d.coverage, 2)))]
    runs.sort(key=lambda run: (run[0].state != "clean", run[0].state == "suspect"))
    return [Stretch((run[0].day - first).days, run) for run in runs if run[0].state]
