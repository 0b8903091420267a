"""TNC-Detect, exactly as in Algorithm 1 of the TNC-Defense paper."""

from collections.abc import Iterator

import numkong
import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import (
    DOMINANT_OUTLIERS,
    ZERO_VARIANCE,
    Detector,
    Fit,
    Floats,
    Parameters,
    Score,
)
from sentinel_core.errors import CalibrationError
from sentinel_core.logs.log import Array, Extent
from sentinel_core.logs.profile import Profile

K_MIN = 2.5
K_MAX = 6.0
SMOOTHING = 1e-12

# The checks on calibration data are ours: the paper assumes that it is clean.
_BULK_SHARE = 0.95
_MAX_INFLATION = 8.0
# An honest run that changes its mind makes a tall spike, but at a step or two only.
_MAX_STEP_INFLATION = 40.0
_OUTLIER_DEVIATIONS = 6.0
_MAD_TO_DEVIATION = 1.4826


class TncDetector(Detector):
    confirmer = None

    def __init__(self, profile: Profile) -> None:
        self.extent = Extent(profile.calls)

    def reduce(self, tensors: Iterator[Array], condition: Array | None) -> Floats:
        return adjacent_mse(next(tensors))

    def outliers(self, features: Floats) -> NDArray[np.bool_]:
        # Clean values have a long right tail, which the logarithm evens out.
        logs = np.log(features + np.finfo(float).tiny)
        excess = logs - np.median(logs, axis=0)
        spread = _MAD_TO_DEVIATION * np.median(np.abs(excess), axis=0)
        return np.asarray((excess > _OUTLIER_DEVIATIONS * spread).any(axis=1))

    def fit(self, features: Floats, folds: NDArray[np.int64]) -> Fit:
        _require_usable(features)
        flags = np.zeros(len(features), bool)
        for fold in np.unique(folds):
            held_out = folds == fold
            others = boundary(features[~held_out])
            flags[held_out] = (excess(others, features[held_out]) > 1).any(axis=1)
        return Fit(boundary(features), flags)

    def score(self, parameters: Parameters, features: Floats) -> Score:
        ratios = excess(parameters, features)
        violations = np.flatnonzero(ratios > 1)  # Equation 8
        return Score(float(ratios.max()), int(violations[-1]) if len(violations) else None)

    def drifted(self, parameters: Parameters, scores: Floats) -> bool:
        return False  # The paper has no such test.


def adjacent_mse(frames: Array) -> Floats:
    """Equation 4. numkong reads half precision directly; converting it first would cost more."""
    rows = frames.reshape(len(frames), -1)
    distances = np.asarray(numkong.sqeuclidean(rows[:-1], rows[1:]), np.float64)
    return distances.reshape(-1) / int(rows.shape[1])


def boundary(features: Floats) -> Parameters:
    """Equations 5 to 7: the boundary at each step is mean + margin."""
    deviation = features.std(axis=0, ddof=1)
    calmness = (deviation.max() - deviation) / (deviation.max() - deviation.min() + SMOOTHING)
    k = K_MIN + (K_MAX - K_MIN) * calmness
    return {"mean": features.mean(axis=0), "margin": k * deviation}


def excess(parameters: Parameters, features: Floats) -> Floats:
    return (features - parameters["mean"]) / parameters["margin"]


def _require_usable(features: Floats) -> None:
    bulk = np.sort(features, axis=0)[: int(_BULK_SHARE * len(features))]
    bulk_deviation = bulk.std(axis=0, ddof=1)
    if (bulk_deviation <= 1e-9 * bulk.mean(axis=0)).any():
        raise CalibrationError(ZERO_VARIANCE)
    inflation = features.std(axis=0, ddof=1) / bulk_deviation
    if not (
        np.quantile(inflation, 0.75) <= _MAX_INFLATION and inflation.max() <= _MAX_STEP_INFLATION
    ):
        raise CalibrationError(DOMINANT_OUTLIERS)
