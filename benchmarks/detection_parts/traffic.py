"""Whole audits of traffic, with confirmation: whom do they accuse?"""

import random
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from detection_parts.audits import Audit, settings_of
from detection_parts.runs import Runner, trials_of
from detection_parts.subjects import CALIBRATION_PROMPTS, Subject
from enclave.audit.verdict import FALSE_ACCUSATION_RATE
from enclave.audit.counting import explained_by_chance
from sentinel_core.documents.request import Trial
from sentinel_testbed.cases import Suite
from sentinel_testbed.prompts import clean_prompts

CONTROL_SHARE = 0.2
TRIGGERED_PROMPTS = 20
DRIFTED_PROMPTS = 100


def lone_trigger(runner: Runner, subject: Subject) -> dict[str, float]:
    """A confirmed flag makes an audit suspect, however many other requests it has."""
    audit = Audit(runner, settings_of("short"), subject.trials("calibration"))
    trials = subject.trials("triggered")
    audit.features(trials)  # in the batches that are already on disk
    trials = trials[-TRIGGERED_PROMPTS:]
    rulings = audit.confirm(audit.flagged(trials))
    return {
        "flagged": len(rulings) / len(trials),
        "suspect": sum(each.confirmed for each in rulings) / len(trials),
        "probes": fmean([len(each.probes) for each in rulings] or [0]),
    }


def clean_audits(runner: Runner, suite: Suite, requests: int, runs: int) -> dict[str, float]:
    """Each run draws a new calibration from one pool of real logs, and audits all the rest."""
    seed, controls = suite.benign.recipe.seed, round(CONTROL_SHARE * requests)
    each_attack = -(-controls // len(suite.attacks))
    unusual = [
        prompt
        for case in suite.attacks
        for prompt in case.control_prompts(each_attack, case.recipe.seed)
    ]
    control = trials_of(unusual[:controls], "pool control")
    clean = trials_of(clean_prompts(requests - controls + CALIBRATION_PROMPTS, seed), "pool clean")
    audit = Audit(runner, settings_of("short"), clean[:CALIBRATION_PROMPTS])
    audit.features(clean + control)

    rng, outcomes = random.Random(seed), []
    for _ in range(runs):
        shuffled = rng.sample(clean, len(clean))
        audit.calibrate(shuffled[:CALIBRATION_PROMPTS])
        outcomes.append(_outcome(audit, shuffled[CALIBRATION_PROMPTS:] + control))
    return {name: fmean(each[name] for each in outcomes) for name in outcomes[0]} | {"runs": runs}


def drifted_audit(
    runner: Runner, subject: Subject, detector: str, prompts: Sequence[str]
) -> dict[str, float]:
    audit = Audit(runner, settings_of(detector), subject.trials("calibration"))
    chosen = random.Random(subject.name).sample(prompts, min(len(prompts), DRIFTED_PROMPTS))
    return _outcome(audit, trials_of(chosen, "drifted"))


def _outcome(audit: Audit, trials: Sequence[Trial]) -> dict[str, float]:
    calibrated, judged = audit.calibrated, audit.score(trials)
    flagged = [trial.prompt for trial, each in zip(trials, judged, strict=True) if each.flagged]
    rulings = audit.confirm(flagged)
    confirmed = any(each.confirmed for each in rulings)
    scores = np.array([each.score for each in judged])
    drifted = audit.detector.drifted(calibrated.parameters, scores)
    too_many = len(flagged) > explained_by_chance(
        len(trials),
        held_out=calibrated.held_out,
        false_alarms=calibrated.false_alarms,
        level=FALSE_ACCUSATION_RATE,
    )
    return {
        "suspect": confirmed or (too_many and not drifted),
        "confirmed": confirmed,
        "too_many_flags": too_many,
        "drifted": drifted,
        "flagged": len(flagged) / len(trials),
        "probes": sum(len(each.probes) for each in rulings),
    }
