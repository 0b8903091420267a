"""From the features of clean samples to a detector's parameters and its false-alarm count."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Detector, Floats, Parameters
from sentinel_core.documents.detectors import Departure
from sentinel_core.errors import CalibrationError
from sentinel_core.limits import LIMITS

FOLDS = 10
MAX_SET_ASIDE = 0.1
_HONEST_OUTLIERS = 0.004


@dataclass(frozen=True, repr=False)
class Calibrated:
    """A detector's parameters, and the counts that a report gives of their calibration."""

    parameters: Parameters
    set_aside: int
    held_out: int
    false_alarms: int
    sensitivity: Mapping[Departure, float]
    # For each row, whether it was fitted on and not set aside.
    kept: NDArray[np.bool_]


def calibrate(
    detector: Detector,
    rows: Sequence[Floats],
    groups: Sequence[bytes],
    *,
    from_traffic: bool = False,
) -> Calibrated:
    """Fits the detector on rows of features. Rows of one group are of one prompt."""
    _require_enough(len(set(groups)))
    if len({len(row) for row in rows}) != 1:
        raise CalibrationError("the samples' conditions differ in size, or some have none")
    features = np.stack(rows)
    if not np.isfinite(features).all():
        raise CalibrationError("a calibration log holds NaN or infinity")

    # Traffic may hold triggered samples, which would widen the boundary that should catch them.
    kept = ~detector.outliers(features) if from_traffic else np.ones(len(features), bool)
    if (~kept).mean() > MAX_SET_ASIDE:
        raise CalibrationError(
            f"more than {MAX_SET_ASIDE:.0%} of this traffic are outliers; calibrate on the "
            "auditor's prompts and audit the traffic against that"
        )

    # A prompt stays within one fold, or its repeats would make it look familiar.
    _, first, group = np.unique(np.array(groups)[kept], return_index=True, return_inverse=True)
    _require_enough(len(first))
    fit = detector.fit(features[kept], group % FOLDS)
    false_alarms = int(fit.held_out_flags[first].sum())
    if 2 * false_alarms > len(first):
        raise CalibrationError("the detector flags most of these clean samples, so it is of no use")
    # The first few set aside may well be honest. Audits will flag their like, so they count.
    set_aside = int((~kept).sum())
    honest = min(set_aside, int(_HONEST_OUTLIERS * len(first) + 0.5))
    return Calibrated(
        fit.parameters, set_aside, len(first) + honest, false_alarms + honest, fit.sensitivity, kept
    )


def _require_enough(prompts: int) -> None:
    if prompts < LIMITS.min_calibration_prompts:
        raise CalibrationError(
            f"too few samples: a baseline needs {LIMITS.min_calibration_prompts} distinct ones"
        )
