"""A calibrated detector on one model, used as the enclave and the provider use it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from detection_parts.runs import Probes, Runner, Served, Trajectories
from enclave.audit.calibration import calibrate
from enclave.audit.confirmation_plan import seeded
from enclave.audit.intake import prompt_group
from enclave.detectors.base import ConfirmationResult, Confirmer, Floats, Parameters, Score
from enclave.detectors.registry import make_detector
from sentinel_core.documents.detectors import DETECTORS, Departure, DetectorName, DetectorSettings
from sentinel_core.documents.request import Trial
from sentinel_core.errors import InputError
from sentinel_core.logs.prompt import Run, rerun_prompt

# Our methods by the logs that they read. `short` and `blind` are `tiles` on the first steps only,
# and without embeddings. `unrelated_parent` is `parent` against a model that was trained apart.
PROBING = ("parent", "unrelated_parent")
WATCHING = ("tiles", "short", "blind", "tnc")
# Stands in for the digest of a request, from which a confirmation's seeds follow.
_REQUEST = "benchmark"


@dataclass(frozen=True)
class Method:
    """A detector with its source of logs. A `blind` one gets no prompt embeddings."""

    runner: Runner
    settings: DetectorSettings
    trigger_words: Collection[str] = ()
    blind: bool = False


def method_of(name: str, served: Served, scheduler: str, steps: int) -> Method | None:
    """None if it needs a parent that the subject does not have."""
    subject = served.subject
    if name in PROBING:
        locate = subject.parent if name == "parent" else subject.unrelated_parent
        if not (parent := locate() if locate else None):
            return None
        probes = Probes(served, parent, scheduler)
        revision = DETECTORS["parent"].revision
        settings = DetectorSettings(name="parent", revision=revision, parent=probes.parent)
        return Method(probes, settings, subject.trigger_words)
    detector: DetectorName = "tnc" if name == "tnc" else "tiles"
    settings = DetectorSettings(
        name=detector,
        revision=DETECTORS[detector].revision,
        short=name == "short",
        encoder=served.bench.encoder_digest if name in ("tiles", "short") else None,
    )
    runner = Trajectories(served, scheduler, steps)
    return Method(runner, settings, subject.trigger_words, blind=name == "blind")


class Audit:
    """Calibrates on creation."""

    def __init__(self, method: Method, calibration: Sequence[Trial]) -> None:
        self._method = method
        self.detector = make_detector(method.settings, method.runner.profile)
        extent = self.detector.extent
        self._extent = replace(extent, condition=extent.condition and not method.blind)
        self._known: dict[Run, Floats] = {}
        self.calibrate(calibration)

    def calibrate(self, trials: Sequence[Trial]) -> None:
        self._calibration = self.runs(trials)
        rows = self.features(self._calibration)
        groups = list(map(prompt_group, [run.prompt for run in self._calibration], rows))
        self.calibrated = calibrate(self.detector, rows, groups)
        vars(self).pop("_with_bar", None)

    def runs(self, trials: Sequence[Trial]) -> list[Run]:
        """Without the declared trigger words, as the provider runs them."""
        words = self._method.trigger_words
        return [Run(rerun_prompt(each.prompt_bytes(), words), each.seed) for each in trials]

    def features(self, runs: Sequence[Run]) -> list[Floats]:
        new = [run for run in dict.fromkeys(runs) if run not in self._known]
        for run, log in zip(new, self._method.runner.logs(new, self._extent), strict=True):
            self._known[run] = self.detector.features(log)
        return [self._known[run] for run in runs]

    def passes(self) -> float:
        """The mean number of denoiser passes for one of the calibration's requests."""
        return self._method.runner.passes(self._calibration, self._extent)

    def stated_sensitivity(self) -> Mapping[Departure, float]:
        """That of a baseline without confirmation's own runs, which cost seven times as much."""
        confirmer, fit = self.detector.confirmer, self.calibrated
        if confirmer is None:
            return fit.sensitivity
        return confirmer.sensitivity(fit.parameters, fit.sensitivity)

    def score(self, trials: Sequence[Trial]) -> list[Score]:
        parameters = self.calibrated.parameters
        return [self.detector.score(parameters, row) for row in self.features(self.runs(trials))]

    def confirm(
        self, trials: Sequence[Trial], audited: int
    ) -> list[tuple[ConfirmationResult, int]]:
        """For each flagged request among so many: the result, and the runs that it took."""
        confirmer, prompts = self._confirmer, [run.prompt for run in self.runs(trials)]
        plans = [seeded(confirmer.runs(prompt), _REQUEST, prompt) for prompt in prompts]
        made: list[dict[int, Floats]] = [{} for _ in prompts]
        while True:
            results = [
                confirmer.rule(self._with_bar, prompt, known, audited)
                for prompt, known in zip(prompts, made, strict=True)
            ]
            needed = [(row, need) for row, each in enumerate(results) for need in each.needs]
            if not needed:
                return list(zip(results, map(len, made), strict=True))
            rows = self.features([plans[row][need] for row, need in needed])
            for (row, need), features in zip(needed, rows, strict=True):
                made[row][need] = features

    @property
    def _confirmer(self) -> Confirmer:
        if self.detector.confirmer is None:
            raise InputError(f"the detector {self._method.settings.name} has no confirmation")
        return self.detector.confirmer

    @cached_property
    def _with_bar(self) -> Parameters:
        """The parameters with confirmation's own, which take several more runs for each prompt."""
        confirmer, parameters = self._confirmer, self.calibrated.parameters
        plans = {
            run.prompt: seeded(confirmer.calibration_runs(run.prompt), _REQUEST, run.prompt)
            for run in self._calibration[: confirmer.calibration_prompts]
        }
        self.features([run for runs in plans.values() for run in runs])
        examples = [(prompt, self.features(runs)) for prompt, runs in plans.items() if runs]
        return {**parameters, **(confirmer.calibrate(parameters, examples) if plans else {})}
