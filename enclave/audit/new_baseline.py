"""Makes a baseline from one block of a stream.

1. Read the block's samples, and leave out the odd ones.
2. Fit the detector, and measure it on held-out samples.
3. Set the bar of its confirmation, from the fresh runs that came with some prompts.
4. Write the baseline, and what a report may say of it.
"""

import math
from collections import Counter
from collections.abc import Sequence

import numpy as np

from enclave.audit.baseline import Baseline, BaselineHeader
from enclave.audit.calibration import calibrate
from enclave.audit.confirmation_plan import seeded
from enclave.audit.intake import Block, Measured, read_samples
from enclave.audit.scorer import confirmer_of
from enclave.detectors.registry import make_detector
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.report import Calibration
from sentinel_core.documents.request import Request, Target
from sentinel_core.encoding import encode, sha256
from sentinel_core.errors import CalibrationError, InputError
from sentinel_core.logs.prompt import Run, rerun_prompt

# Shares are rounded down to this step, so that they tell next to nothing about any one sample.
_SHARE_STEP = 20


def make_baseline(
    reader: Reader,
    order: Request,
    target: Target,
    *,
    samples: int,
    trigger_words: tuple[str, ...],
    salt: bytes,
    request_digest: str,
    word_salt: bytes = b"",
) -> tuple[Calibration, bytes]:
    """The result and the baseline of one target.

    `order` is the request for the calibration, and `request_digest` is of the one being answered.
    """
    detector = make_detector(target.detector, target.profile)
    confirmer = confirmer_of(detector, target)
    left = confirmer.calibration_prompts if confirmer else 0

    def further_runs(prompt: bytes) -> list[Run]:
        nonlocal left
        left -= 1
        if confirmer is None or left < 0:
            raise InputError("too many samples of the calibration come with further runs")
        prompt = rerun_prompt(prompt, trigger_words)
        return seeded(confirmer.calibration_runs(prompt), request_digest, prompt)

    # 1.
    block = Block(
        count=samples,
        layouts=[(target.profile, detector)],
        trials=order.trials,
        request_digest=request_digest,
        trigger_words=[trigger_words],
        calibration_runs=further_runs,
    )
    read = list(read_samples(reader, block))
    measured = [each for each in read if isinstance(each, Measured)]
    if order.trials and len(measured) < samples:
        raise CalibrationError("a calibration needs a log for each of the auditor's prompts")
    usable = _usable(measured)
    if len(usable) < order.min_coverage * (order.samples or 0):
        raise CalibrationError(
            f"too few samples: the request asks for {order.samples}, and {len(usable)} usable "
            "ones came"
        )

    # A warning from numpy would tell the host something about the logs.
    with np.errstate(all="ignore"):
        # 2.
        from_traffic = order.source == "traffic"
        rows, groups = [each.log.features for each in usable], [each.group for each in usable]
        calibrated = calibrate(detector, rows, groups, from_traffic=from_traffic)
        parameters, seen = dict(calibrated.parameters), calibrated.sensitivity

        # 3.
        if confirmer and confirmer.calibration_prompts:
            examples = [
                (rerun_prompt(each.prompt, trigger_words), each.calibration_runs)
                for each, kept in zip(usable, calibrated.kept, strict=True)
                if kept and each.calibration_runs
            ]
            parameters |= confirmer.calibrate(parameters, examples)
            seen = confirmer.sensitivity(parameters, seen)

    # 4.
    sensitivity = {
        kind: math.floor(share * _SHARE_STEP + 1e-9) / _SHARE_STEP for kind, share in seen.items()
    }
    header = BaselineHeader(
        salt=salt,
        auditor=order.auditor,
        provider=order.provider,
        model_digest=order.model_of(target).digest,
        profile_digest=target.profile.digest,
        detector=target.detector,
        held_out=calibrated.held_out,
        false_alarms=calibrated.false_alarms,
        sensitivity=sensitivity,
        trigger_words=trigger_words,
        word_digests=tuple(sha256(encode([word_salt, word])) for word in trigger_words),
        from_traffic=from_traffic,
    )
    baseline = Baseline(header, parameters).to_bytes()
    result = Calibration(
        baseline=sha256(baseline),
        samples=len(usable),
        set_aside=calibrated.set_aside,
        held_out=header.stated_held_out,
        false_alarms=calibrated.false_alarms,
        sensitivity=sensitivity,
        trigger_words=len(trigger_words),
        logs=tuple(each.runs_digest if isinstance(each, Measured) else None for each in read),
    )
    return result, baseline


def _usable(samples: Sequence[Measured]) -> list[Measured]:
    """Without those that are not finite, or whose prompt embedding has another size than most."""
    sizes = Counter(len(each.log.features) for each in samples)
    usual = max(sizes, key=sizes.__getitem__, default=0)
    return [
        each
        for each in samples
        if len(each.log.features) == usual
        and all(np.isfinite(row).all() for row in (each.log.features, *each.calibration_runs))
    ]
