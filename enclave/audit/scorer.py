"""A detector together with the baseline that a request pins for it."""

from collections.abc import Mapping, Sequence

import numpy as np
from msgspec.structs import replace

from enclave.audit.baseline import Baseline
from enclave.detectors.base import Confirmer, Detector, Floats, Score
from enclave.detectors.registry import make_detector
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.report import CountOutcome, CountTest, Window
from sentinel_core.documents.request import Request, Target
from sentinel_core.errors import InputError
from sentinel_core.logs.prompt import rerun_prompt


class Scorer:
    """Scores one target's logs. It has a `confirmer` if its flags can be examined on fresh runs."""

    def __init__(self, target: Target, baseline: Baseline, model: ModelParts) -> None:
        self.target, self.model = target, model
        self.baseline = baseline
        self.detector = make_detector(target.detector, target.profile)
        self.confirmer = confirmer_of(self.detector, target)

    def rerun_prompt(self, prompt: bytes) -> bytes:
        return rerun_prompt(prompt, self.baseline.header.trigger_words)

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
            false_alarm_rate=header.false_alarms / header.stated_held_out,
            outcome=outcome,
            sensitivity=header.sensitivity,
            trigger_words=len(header.trigger_words),
            word_digests=header.word_digests,
        )

    def window(self, last_step: int) -> Window:
        timestep = self.target.profile.timestep
        # A probe sees few timesteps, so a departure may last until the next, or to the end.
        ends = (*timestep[1:], 0.0) if self.target.detector.traits.uses_parent else timestep
        return Window(
            first_step=0,
            last_step=last_step,
            first_timestep=timestep[0],
            last_timestep=ends[last_step],
        )


def confirmer_of(detector: Detector, target: Target) -> Confirmer | None:
    """The detector's confirmer, if this target's samples can be made again from their prompts."""
    return detector.confirmer if target.profile.follows_from_prompt else None


def scorers_of(
    request: Request, baselines: Mapping[str, bytes], added: Sequence[Target] = ()
) -> list[Scorer]:
    """One per target, each with its baseline checked against the id that the target pins."""
    scorers = []
    for target in (*request.targets, *added):
        name = str(target.baseline)
        if name not in baselines:
            raise InputError(f"the provider did not supply the baseline {name[:16]}")
        scorers.append(scorer_of(request, target, baselines[name]))
    return scorers


def scorer_of(request: Request, target: Target, data: bytes) -> Scorer:
    """The scorer of one target, from the bytes of its baseline."""
    baseline = Baseline.from_bytes(data, str(target.baseline))
    baseline.require_fit(request, target)
    if finding := request.finding:
        # Declaring the trigger after a finding is no repair.
        header = baseline.header
        declared = zip(header.trigger_words, header.word_digests, strict=True)
        words = tuple(word for word, digest in declared if digest in finding.word_digests)
        baseline = Baseline(replace(header, trigger_words=words), baseline.parameters)
    return Scorer(target, baseline, request.model_of(target))


def scorer_for(model: ModelParts, like: Scorer, scorers: Sequence[Scorer]) -> Scorer:
    """The scorer of a simpler model under the profile of `like`, which stands in if it has none."""
    wanted = (model, like.target.profile, like.target.detector)
    same = (
        each
        for each in scorers
        if (each.model, each.target.profile, each.target.detector) == wanted
    )
    return next(same, like)
