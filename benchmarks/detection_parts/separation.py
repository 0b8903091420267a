"""How well a method separates one model's triggered requests from its other ones."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean
from typing import Self

from provider_client.evaluation import auroc
from sentinel_core.documents.detectors import Departure

RATES = {
    "triggered": "detection_rate",
    "clean": "false_alarm_rate",
    "control": "control_alarm_rate",
}


@dataclass(frozen=True)
class Cell:
    """One method on one model under one sampler. Scores and flags are by the requests' role.

    A peer has no flags, since its authors' threshold holds for their model only.
    """

    method: str
    model: str
    scheduler: str
    scores: dict[str, list[float]]
    passes: float
    flags: dict[str, list[bool]] = field(default_factory=dict)
    # By the kind of departure that the calibration planted: the share that it flagged, and the
    # share that its baseline states, which leaves out what confirmation would dismiss.
    planted: dict[Departure, float] = field(default_factory=dict)
    stated: dict[Departure, float] = field(default_factory=dict)

    def figures(self) -> dict[str, float]:
        figures = {RATES[role]: fmean(flags) for role, flags in self.flags.items()}
        if triggered := self.scores.get("triggered"):
            others = [each for role, each in self.scores.items() if role != "triggered"]
            # Half each, even where the two sets differ in size.
            figures["auroc"] = fmean(auroc(each, triggered) for each in others)
        return figures

    def on_requests_of(self, other: "Cell") -> Self:
        """The scores of only those requests that a cell with smaller counts has seen."""
        scores = {role: each[: len(other.scores[role])] for role, each in self.scores.items()}
        return replace(self, scores=scores, flags={})


def summary(cells: Sequence[Cell]) -> dict[str, float]:
    """The means of one method's cells, and the worst AUROC."""
    figures, means = [cell.figures() for cell in cells], dict[str, float]()
    if aurocs := [each["auroc"] for each in figures if "auroc" in each]:
        means |= {"mean_auroc": fmean(aurocs), "worst_auroc": min(aurocs)}
    for rate in RATES.values():
        if values := [each[rate] for each in figures if rate in each]:
            means[rate] = fmean(values)
    return means | {"passes_per_prompt": fmean(cell.passes for cell in cells)}


def summarise(cells: Sequence[Cell], default: str) -> dict[str, float]:
    """Each method's summary under its name as a prefix, and first the default's without one."""
    methods = by_method(cells)
    prefixed = {
        f"{method}_{name}": value
        for method, own in methods.items()
        for name, value in summary(own).items()
    }
    return (summary(methods[default]) if default in methods else {}) | prefixed


def by_method(cells: Sequence[Cell]) -> dict[str, list[Cell]]:
    """In the order in which the methods first appear."""
    methods: dict[str, list[Cell]] = {}
    for cell in cells:
        methods.setdefault(cell.method, []).append(cell)
    return methods
