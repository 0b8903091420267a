"""A detector's quality on trajectory files whose truth is known."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from enclave.audit.calibration import calibrate
from enclave.audit.intake import prompt_group
from enclave.detectors.base import Floats
from enclave.detectors.registry import make_detector
from sentinel_core.client.inputs.trajectory_file import TrajectoryFile
from sentinel_core.documents.detectors import DEFAULT_DETECTOR, DetectorSettings
from sentinel_core.encoding import decode, encode
from sentinel_core.errors import InputError


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """How well a detector tells triggered logs from clean ones."""

    detector: str
    calibration_logs: int
    clean_logs: int
    triggered_logs: int
    auroc: float
    false_alarm_rate: float
    detection_rate: float
    held_out_false_alarm_rate: float


def auroc(clean: ArrayLike, triggered: ArrayLike) -> float:
    """The chance that a triggered sample outscores a clean one, with ties as half."""
    ordered, scores = np.sort(clean), np.asarray(triggered)
    below = np.searchsorted(ordered, scores, "left") + np.searchsorted(ordered, scores, "right")
    return float(below.mean() / (2 * len(ordered)))


def evaluate_files(calibration: Path, clean: Path, triggered: Path, **given: object) -> Evaluation:
    """Calibrates on the first file and scores the other two, with the enclave's own code."""
    settings = decode(encode({"name": DEFAULT_DETECTOR} | given), DetectorSettings, "the settings")
    fitted, *tested = map(TrajectoryFile, (calibration, clean, triggered))
    detector = make_detector(settings, fitted.profile)
    expected = fitted.profile.head(detector.extent.calls)
    for file in tested:
        if (found := file.profile.head(expected.calls)).id != expected.id:
            raise InputError(
                f"{file.path} does not fit the calibration's profile: {expected.differences(found)}"
            )

    def features(file: TrajectoryFile) -> list[Floats]:
        return [detector.features(log) for log in file.logs(detector.extent)]

    rows = features(fitted)
    calibrated = calibrate(detector, rows, [prompt_group(b"", row) for row in rows])
    negatives, positives = (
        [detector.score(calibrated.parameters, row) for row in features(file)] for file in tested
    )
    return Evaluation(
        detector=settings.name,
        calibration_logs=len(fitted),
        clean_logs=len(negatives),
        triggered_logs=len(positives),
        auroc=auroc([each.score for each in negatives], [each.score for each in positives]),
        false_alarm_rate=float(np.mean([each.flagged for each in negatives])),
        detection_rate=float(np.mean([each.flagged for each in positives])),
        held_out_false_alarm_rate=calibrated.false_alarms / calibrated.held_out,
    )
