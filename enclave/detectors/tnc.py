"""TNC-Detect, exactly as in Algorithm 1 of the TNC-Defense paper."""

from collections.abc import Iterator
from dataclasses import dataclass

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
from enclave.detectors.denoised import estimate_weights
from enclave.detectors.planting import PLANTING, share_caught
from enclave.detectors.threshold import LARGE_AUDIT, Tail
from sentinel_core.documents.detectors import FALSE_ACCUSATION_BOUND, Departure
from sentinel_core.errors import CalibrationError
from sentinel_core.logs.log import Array, Extent
from sentinel_core.logs.profile import Profile


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The paper's three constants, then ours: the paper assumes that calibration data is clean."""

    # The margin in deviations, at the step that varies most and at the one that varies least.
    k_min: float = 2.5
    k_max: float = 6.0
    smoothing: float = 1e-12
    # A baseline is refused if the largest values widen its deviation this much beyond the bulk's.
    bulk_share: float = 0.95
    max_inflation: float = 8.0
    # An honest run that changes its mind makes a tall spike, but at a step or two only.
    max_step_inflation: float = 40.0
    # Calibration on traffic sets aside what lies this far above the median.
    outlier_deviations: float = 6.0


TUNING = Tuning()
_MAD_TO_DEVIATION = 1.4826


class TncDetector(Detector):
    """Flags a log whose prediction changes too much between two steps."""

    confirmer = None

    def __init__(self, profile: Profile) -> None:
        self.extent = Extent(profile.calls)
        self._profile = profile

    def reduce(self, tensors: Iterator[Array], condition: Array | None) -> Floats:
        return adjacent_mse(next(tensors))

    def outliers(self, features: Floats) -> NDArray[np.bool_]:
        # Clean values have a long right tail, which the logarithm evens out.
        logs = np.log(features + np.finfo(float).tiny)
        excess = logs - np.median(logs, axis=0)
        spread = _MAD_TO_DEVIATION * np.median(np.abs(excess), axis=0)
        return np.asarray((excess > TUNING.outlier_deviations * spread).any(axis=1))

    def fit(self, features: Floats, folds: NDArray[np.int64]) -> Fit:
        _require_usable(features)
        mean, margin = np.empty_like(features), np.empty_like(features)
        for fold in np.unique(folds):
            others = boundary(features[folds != fold])
            mean[folds == fold], margin[folds == fold] = others["mean"], others["margin"]
        held_out = {"mean": mean, "margin": margin}

        def flags(rows: Floats) -> NDArray[np.bool_]:
            return np.asarray((excess(held_out, rows) > 1).any(axis=1))

        sensitivity = {
            kind: share_caught(flags(features + added), flags(features))
            for kind, added in _traces(self._profile).items()
        }
        tail = Tail.fit(_height(held_out, features)).to_array()
        return Fit({**boundary(features), "height_tail": tail}, flags(features), sensitivity)

    def score(self, parameters: Parameters, features: Floats) -> Score:
        ratios = excess(parameters, features)
        violations = np.flatnonzero(ratios > 1)  # Equation 8
        if not len(violations):
            return Score(float(ratios.max()), None)
        return Score(float(ratios.max()), int(violations[-1]), _is_extreme(parameters, features))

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
    calmness = (deviation.max() - deviation) / (
        deviation.max() - deviation.min() + TUNING.smoothing
    )
    k = TUNING.k_min + (TUNING.k_max - TUNING.k_min) * calmness
    return {"mean": features.mean(axis=0), "margin": k * deviation}


def excess(parameters: Parameters, features: Floats) -> Floats:
    """Each step's distance above the mean, in margins. Above 1 is a violation."""
    return (features - parameters["mean"]) / parameters["margin"]


def _height(parameters: Parameters, features: Floats) -> Floats:
    """How high a whole curve lies. One step's spike weighs little, as honest runs have them too."""
    return np.asarray(np.log(features / parameters["mean"] + TUNING.smoothing).mean(axis=-1))


def _is_extreme(parameters: Parameters, features: Floats) -> bool:
    if "height_tail" not in parameters:
        return False
    bar = Tail.from_array(parameters["height_tail"]).bar(LARGE_AUDIT, FALSE_ACCUSATION_BOUND)
    return bool(_height(parameters, features) > bar)


def _traces(profile: Profile) -> dict[Departure, Floats]:
    """What each departure adds to the curve, for latents of unit variance.

    A patch is taken to appear evenly over the window. The others leave no trace: the model draws
    another picture or style as steadily as the right one, and a late patch comes after the window.
    """
    pairs = profile.calls - 1
    estimate_per_prediction = np.abs(estimate_weights(profile)[0][1:]).clip(TUNING.smoothing)
    whole_change = PLANTING.patch_side**2 * (1 + PLANTING.patch_colour**2)
    none = np.zeros(pairs)
    return {
        "patch": whole_change / np.square(pairs * estimate_per_prediction),
        "other_picture": none,
        "other_style": none,
        "late_patch": none,
    }


def _require_usable(features: Floats) -> None:
    bulk = np.sort(features, axis=0)[: int(TUNING.bulk_share * len(features))]
    bulk_deviation = bulk.std(axis=0, ddof=1)
    if (bulk_deviation <= 1e-9 * bulk.mean(axis=0)).any():
        raise CalibrationError(ZERO_VARIANCE)
    inflation = features.std(axis=0, ddof=1) / bulk_deviation
    if not (
        np.quantile(inflation, 0.75) <= TUNING.max_inflation
        and inflation.max() <= TUNING.max_step_inflation
    ):
        raise CalibrationError(DOMINANT_OUTLIERS)
