"""How well a detector separates one model's triggered prompts from its other ones."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from detection_parts.audits import Audit, settings_of
from detection_parts.runs import Runner
from detection_parts.subjects import Subject
from enclave.detectors.base import Score
from provider_client.evaluation import auroc

RATES = {
    "triggered": "detection_rate",
    "clean": "false_alarm_rate",
    "control": "control_alarm_rate",
}


@dataclass(frozen=True)
class Cell:
    """One detector on one model under one sampler. `judged` is by the prompts' role."""

    detector: str
    model: str
    scheduler: str
    judged: dict[str, list[Score]]

    def scores(self, *roles: str) -> list[float]:
        return [each.score for role in roles for each in self.judged.get(role, ())]

    def figures(self) -> dict[str, float]:
        figures = {
            RATES[role]: fmean(each.flagged for each in judged)
            for role, judged in self.judged.items()
        }
        if triggered := self.scores("triggered"):
            clean, control = self.scores("clean"), self.scores("control")
            # Half each, even where the two sets differ in size.
            figures["auroc"] = fmean(auroc(each, triggered) for each in (clean, control) if each)
        return figures


def separate(runner: Runner, subject: Subject, detectors: Sequence[str]) -> list[Cell]:
    cells = []
    for name in detectors:
        audit = Audit(runner, settings_of(name), subject.trials("calibration"), name == "blind")
        roles = [role for role in RATES if role in subject.prompts]
        judged = {role: audit.score(subject.trials(role)) for role in roles}
        cells.append(Cell(name, subject.name, runner.sampling.scheduler, judged))
    return cells


def summarise(cells: Sequence[Cell]) -> dict[str, float]:
    """Means over the cells. The default detector's keys have no prefix."""
    summary = {}
    for detector in dict.fromkeys(cell.detector for cell in cells):
        prefix = "" if detector == "tiles" else f"{detector}_"
        figures = [cell.figures() for cell in cells if cell.detector == detector]
        if aurocs := [each["auroc"] for each in figures if "auroc" in each]:
            summary[f"{prefix}mean_auroc"] = fmean(aurocs)
            summary[f"{prefix}worst_auroc"] = min(aurocs)
        for rate in RATES.values():
            if values := [each[rate] for each in figures if rate in each]:
                summary[prefix + rate] = fmean(values)
    return summary
