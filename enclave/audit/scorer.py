"""A detector together with the baseline that a request pins for it."""

from collections.abc import Mapping

import numpy as np

from enclave.audit.baseline import Baseline
from enclave.detectors.base import Floats, Score
from enclave.detectors.registry import make_detector
from sentinel_core.documents.report import CountOutcome, CountTest, Window
from sentinel_core.documents.request import Request, Target


class Scorer:
    def __init__(self, target: Target, baseline: Baseline) -> None:
        self.target = target
        self.baseline = baseline
        self.detector = make_detector(target.detector, target.profile)
        self.confirmer = self.detector.confirmer if target.profile.follows_from_prompt else None

    def score(self, features: Floats) -> Score | None:
        """None for an invalid log. NaN compares as below every threshold, and must not pass."""
        if not np.isfinite(features).all():
            return None
        with np.errstate(all="ignore"):
            judgement = self.detector.score(self.baseline.parameters, features)
        return None if np.isnan(judgement.score) else judgement

    def count_test(self, outcome: CountOutcome) -> CountTest:
        header = self.baseline.header
        return CountTest(
            baseline=str(self.target.baseline),
            false_alarm_rate=header.false_alarms / header.held_out,
            outcome=outcome,
        )

    def window(self, last_step: int) -> Window:
        timestep = self.target.profile.timestep
        return Window(
            first_step=0,
            last_step=last_step,
            first_timestep=timestep[0],
            last_timestep=timestep[last_step],
        )


def scorers_of(request: Request, baselines: Mapping[str, bytes]) -> list[Scorer]:
    """One per target, each with its baseline checked against the id that the auditor pinned."""
    scorers = []
    for target in request.targets:
        name = str(target.baseline)
        baseline = Baseline.from_bytes(baselines[name], name)
        baseline.require_fit(request, target)
        scorers.append(Scorer(target, baseline))
    return scorers
