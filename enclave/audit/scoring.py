"""The enclave's answers to a calibration and to an audit."""

from collections.abc import Iterable, Sequence
from functools import partial
from statistics import median_low

import numpy as np

from enclave.audit.baseline import Baseline, BaselineHeader
from enclave.audit.calibration import calibrate
from enclave.audit.intake import Absent, Measured
from enclave.audit.scorer import Scorer
from enclave.audit.verdict import FALSE_ACCUSATION_RATE, conclude, explained_by_chance
from enclave.detectors.base import Detector
from sentinel_core.documents.report import (
    Audit,
    Calibration,
    Confirmation,
    CountOutcome,
    SampleResult,
)
from sentinel_core.documents.request import Request
from sentinel_core.encoding import sha256
from sentinel_core.errors import CalibrationError


def answer_calibration(
    request: Request, detector: Detector, samples: Iterable[Absent | Measured], salt: bytes
) -> tuple[Calibration, bytes]:
    measured = [sample for sample in samples if isinstance(sample, Measured)]
    if len(measured) < request.min_coverage * (request.samples or 0):
        raise CalibrationError(
            f"too few samples: the request asks for {request.samples}, and {len(measured)} came"
        )
    calibrated = calibrate(
        detector,
        [sample.features for sample in measured],
        [sample.group for sample in measured],
        from_traffic=request.source == "traffic",
    )
    (target,) = request.targets
    header = BaselineHeader(
        salt=salt,
        auditor=request.auditor,
        provider=request.provider,
        model_digest=request.model_digest,
        profile_digest=target.profile.digest,
        detector=target.detector,
        held_out=calibrated.held_out,
        false_alarms=calibrated.false_alarms,
    )
    baseline = Baseline(header, calibrated.parameters).to_bytes()
    result = Calibration(
        baseline=sha256(baseline),
        samples=len(measured),
        set_aside=calibrated.set_aside,
        held_out=calibrated.held_out,
        false_alarms=calibrated.false_alarms,
    )
    return result, baseline


def answer_audit(
    request: Request, scorers: Sequence[Scorer], samples: Iterable[Absent | Measured]
) -> Audit:
    results = []
    scores: list[dict[bytes, list[float]]] = [{} for _ in scorers]
    for sample in samples:
        result = partial(SampleResult, commitment=sample.commitment)
        if isinstance(sample, Absent):
            results.append(result(status="unchecked", reason=sample.reason))
            continue
        result = partial(result, log_digest=sample.log_digest, target=sample.target)
        scorer = scorers[sample.target]
        judgement = scorer.score(sample.features)
        if judgement is None:
            results.append(result(status="unchecked", reason="invalid"))
            continue
        scores[sample.target].setdefault(sample.group, []).append(judgement.score)
        if judgement.last_step is None:
            results.append(result(status="clean"))
        else:
            window = scorer.window(judgement.last_step)
            confirmation: Confirmation | None = "awaited" if scorer.confirmer else None
            results.append(result(status="flagged", window=window, confirmation=confirmation))

    # Each baseline in use is one more chance to accuse a clean model.
    level = FALSE_ACCUSATION_RATE / max(1, sum(map(bool, scores)))
    tests = [
        scorer.count_test(_count(scorer, list(by_prompt.values()), level))
        for scorer, by_prompt in zip(scorers, scores, strict=True)
    ]
    return conclude(request, results, tests)


def _count(scorer: Scorer, by_prompt: Sequence[list[float]], level: float) -> CountOutcome:
    # A prompt counts once, by its middle sample, so that no single request speaks for the rest.
    scores = np.array([median_low(each) for each in by_prompt])
    header, flagged = scorer.baseline.header, int((scores > 1).sum())
    if len(scores) and scorer.detector.drifted(scorer.baseline.parameters, scores):
        return "drift"
    if flagged > explained_by_chance(
        len(scores), held_out=header.held_out, false_alarms=header.false_alarms, level=level
    ):
        return "too_many_flags"
    # So few that even a flag on each could be chance, and nothing else can decide.
    if flagged == len(scores) > 0 and not scorer.confirmer:
        return "too_few_prompts"
    return "within_chance"
