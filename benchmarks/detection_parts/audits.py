"""A calibrated detector on one model, used as the enclave and the provider use it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from detection_parts.runs import Runner, trials_of
from enclave.audit.calibration import calibrate
from enclave.audit.intake import prompt_group
from enclave.detectors.base import Floats, Score
from enclave.detectors.registry import make_detector
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.documents.request import Trial


@dataclass(frozen=True)
class Confirmation:
    confirmed: bool
    probes: dict[int, Floats]


class Audit:
    """Calibrates on creation. A `blind` audit leaves the prompt embeddings out."""

    def __init__(
        self,
        runner: Runner,
        settings: DetectorSettings,
        calibration: Sequence[Trial],
        blind: bool = False,
    ) -> None:
        self.detector = make_detector(settings, runner.profile)
        self._runner = runner
        self._extent = replace(self.detector.extent, condition=not blind)
        self._known: dict[Trial, Floats] = {}
        self.calibrate(calibration)

    def calibrate(self, trials: Sequence[Trial], *, from_traffic: bool = False) -> None:
        rows = self.features(trials)
        groups = list(map(prompt_group, [trial.prompt_bytes() for trial in trials], rows))
        self.calibrated = calibrate(self.detector, rows, groups, from_traffic=from_traffic)

    def features(self, trials: Sequence[Trial]) -> list[Floats]:
        new = [trial for trial in dict.fromkeys(trials) if trial not in self._known]
        for trial, log in zip(new, self._runner.logs(new, self._extent.calls), strict=True):
            self._known[trial] = self.detector.features(self._extent.cut(log))
        return [self._known[trial] for trial in trials]

    def score(self, trials: Sequence[Trial]) -> list[Score]:
        parameters = self.calibrated.parameters
        return [self.detector.score(parameters, row) for row in self.features(trials)]

    def flagged(self, trials: Sequence[Trial]) -> list[str]:
        judged = zip(trials, self.score(trials), strict=True)
        return [trial.prompt for trial, judgement in judged if judgement.flagged]

    def confirm(self, prompts: Sequence[str]) -> list[Confirmation]:
        confirmer, parameters = self.detector.confirmer, self.calibrated.parameters
        if confirmer is None:
            raise ValueError("this detector has no confirmation")
        trials = []
        for prompt in prompts:
            probes = confirmer.probes(prompt)
            slots = trials_of([prompt] * len(probes), f"confirm {prompt}")
            trials.append([Trial(probe.prompt, slots[probe.seed_slot].seed) for probe in probes])
        made: list[dict[int, Floats]] = [{} for _ in prompts]
        while True:
            rulings = [
                confirmer.rule(parameters, *each) for each in zip(prompts, made, strict=True)
            ]
            needed = [(row, need) for row, ruling in enumerate(rulings) for need in ruling.needs]
            if not needed:
                confirmed = [ruling.last_step is not None for ruling in rulings]
                return list(map(Confirmation, confirmed, made))
            rows = self.features([trials[row][need] for row, need in needed])
            for (row, need), features in zip(needed, rows, strict=True):
                made[row][need] = features


def settings_of(name: str) -> DetectorSettings:
    """`short` and `blind` are `tiles` on the first steps only, and without embeddings."""
    return DetectorSettings(name="tnc" if name == "tnc" else "tiles", short=name == "short")
