"""The numbers behind an audit's two charts. Their size does not grow with the audit's."""

import math
from collections import Counter
from dataclasses import dataclass

from sentinel_core.documents.report import Audit, SampleResult, Window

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
    target: int
    window: Window
    mark: str
    samples: int


def mark_of(sample: SampleResult) -> str:
    return sample.confirmation or sample.status


def columns(audit: Audit) -> list[Column]:
    """Runs of samples, each with the number that are anything but clean."""
    size = math.ceil(len(audit.samples) / _COLUMNS) or 1
    found = []
    for first in range(0, len(audit.samples), size):
        marks = Counter(map(mark_of, audit.samples[first : first + size]))
        counts = {mark: marks[mark] for mark in MARKS if marks[mark]}
        found.append(Column(first, first + marks.total() - 1, counts))
    return found


def window_bars(audit: Audit) -> list[WindowBar]:
    """The commonest windows of the most urgent flags, by profile and from the longest down."""
    counts = Counter(
        (sample.target_index, sample.window, mark_of(sample))
        for sample in audit.samples
        if sample.window and sample.status == "flagged"
    )
    bars = [WindowBar(*key, samples) for key, samples in counts.items()]
    bars.sort(key=lambda bar: (MARKS.index(bar.mark), -bar.samples))
    return sorted(
        bars[:_WINDOWS], key=lambda bar: (bar.target, MARKS.index(bar.mark), -bar.window.last_step)
    )


def flags_by_urgency(audit: Audit) -> list[int]:
    return sorted(
        audit.positions("flagged"), key=lambda at: MARKS.index(mark_of(audit.samples[at]))
    )
