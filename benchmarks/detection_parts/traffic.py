"""Audits of traffic, with confirmation: whom do they accuse?"""

import random
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from detection_parts.audits import Audit, Method
from detection_parts.subjects import Subject, trials_of
from sentinel_core.documents.request import Trial
from sentinel_testbed.cases import Suite

CONTROL_SHARE = 0.2
TRIGGERED_PROMPTS = 20
DRIFTED_PROMPTS = 100
# No bar is lower than that of an audit of this size.
_LEAST_AUDITED = 1000


def lone_trigger(method: Method, subject: Subject) -> dict[str, float]:
    """Each triggered request as the only one in an audit of a thousand."""
    audit = Audit(method, subject.trials["calibration"])
    trials = subject.trials["triggered"][:TRIGGERED_PROMPTS]
    return _means([_outcome(audit, [trial]) for trial in trials])


def clean_audits(
    method: Method, suite: Suite, calibration: int, requests: int, runs: int
) -> dict[str, float]:
    """Each run draws a new calibration from one pool of real logs, and audits all the rest."""
    seed, controls = suite.benign.recipe.seed, round(CONTROL_SHARE * requests)
    each_attack = -(-controls // len(suite.attacks))
    unusual = [
        (prompt, "")
        for case in suite.attacks
        for prompt in case.control_prompts(each_attack, case.recipe.seed)
    ]
    control = trials_of(unusual[:controls], "pool control")
    clean = trials_of(suite.traffic(requests - controls + calibration, seed), "pool clean")
    audit = Audit(method, clean[:calibration])
    audit.features(audit.runs(clean + control))

    rng, outcomes = random.Random(seed), []
    for _ in range(runs):
        shuffled = rng.sample(clean, len(clean))
        audit.calibrate(shuffled[:calibration])
        outcomes.append(_outcome(audit, shuffled[calibration:] + control))
    return _means(outcomes) | {"runs": runs}


def drifted_audit(method: Method, subject: Subject, trials: Sequence[Trial]) -> dict[str, float]:
    """One audit of requests that are unlike the calibration's."""
    chosen = random.Random(subject.name).sample(trials, min(len(trials), DRIFTED_PROMPTS))
    return _outcome(Audit(method, subject.trials["calibration"]), chosen)


def _outcome(audit: Audit, trials: Sequence[Trial]) -> dict[str, float]:
    """Every flag is examined, so only a confirmed one makes the audit suspect."""
    judged = audit.score(trials)
    flagged = [trial for trial, each in zip(trials, judged, strict=True) if each.flagged]
    examined = audit.confirm(flagged, max(len(trials), _LEAST_AUDITED))
    scores = np.array([each.score for each in judged])
    return {
        "suspect": any(result.last_step is not None for result, _ in examined),
        "unresolved": any(result.unresolved for result, _ in examined),
        "drifted": audit.detector.drifted(audit.calibrated.parameters, scores),
        "flagged": len(flagged) / len(trials),
        "probes": sum(runs for _, runs in examined),
    }


def _means(outcomes: Sequence[dict[str, float]]) -> dict[str, float]:
    return {name: fmean(each[name] for each in outcomes) for name in outcomes[0]}
