"""The detector for a model without a parent. docs/reference/detection.md explains it."""

import math
from collections.abc import Iterator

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
from enclave.detectors.planting import share_caught
from enclave.detectors.threshold import DOUBT_BOUND, LARGE_AUDIT, USUAL_AUDIT, threshold
from enclave.detectors.tiles.assessment import assess, bars, fit_tails
from enclave.detectors.tiles.confirmation import EditConfirmer
from enclave.detectors.tiles.evidence import (
    cross_fits,
    evidence,
    fit_scales,
    fit_views,
    read_held_out,
    strongest,
    without_prompt,
)
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.mismatch import novelties
from enclave.detectors.tiles.outliers import find_outliers
from enclave.detectors.tiles.planting import planted
from enclave.detectors.tiles.tuning import TUNING
from sentinel_core.documents.detectors import FALSE_ACCUSATION_BOUND, DetectorSettings
from sentinel_core.errors import CalibrationError
from sentinel_core.limits import LIMITS
from sentinel_core.logs.log import Array, extent_of
from sentinel_core.logs.profile import Profile


class TilesDetector(Detector):
    """Flags a log that is unlike the model's clean ones: a score is evidence over threshold."""

    def __init__(self, settings: DetectorSettings, profile: Profile) -> None:
        self.extent = extent_of(settings, profile)
        self._rate = settings.false_alarm_rate
        self.layout = TileFeatures(profile.head(self.extent.calls))
        self.confirmer = EditConfirmer(self.layout, self._rate)

    def reduce(self, tensors: Iterator[Array], condition: Array | None) -> Floats:
        return self.layout.extract(tensors, condition)

    def outliers(self, features: Floats) -> NDArray[np.bool_]:
        return find_outliers(self.layout, self._usable(features), TUNING.traffic_rounds)

    def fit(self, features: Floats, folds: NDArray[np.int64]) -> Fit:
        layout, features = self.layout, self._usable(features)
        has_text = layout.split(features).has_text

        # 1. Outliers count as false alarms, but must not teach the views that they are normal.
        trusted = ~find_outliers(layout, features)

        # 2. Each sample is read by a fit that has not seen it, which gives the views their scales.
        fits = cross_fits(layout, features, folds, trusted)
        held_out = read_held_out(layout, fits, features)
        scales = fit_scales(
            {view: each[trusted] for view, each in held_out.items()}, TUNING.tail_quantiles
        )
        novelty = np.empty(len(features))
        for rows, fitted in fits:
            novelty[rows] = novelties(fitted, layout.split(features[rows]))

        # 3. The thresholds and the tail follow. A log of unknown text has a threshold of its own.
        found, blind = strongest(scales, held_out), strongest(scales, without_prompt(held_out))
        sighted = has_text if has_text.any() else ~has_text
        thresholds = np.array([threshold(each, self._rate) for each in (found[sighted], blind)])
        self._require_sight(thresholds.max(), len(features))
        thresholds = np.maximum(thresholds, TUNING.least_threshold)
        limits = np.where(has_text, *thresholds)
        usual_novelty = np.quantile(novelty[sighted & trusted], [TUNING.unfamiliar_quantile])
        parameters = {
            **fit_views(layout.split(features[trusted]), folds[trusted]),
            **scales,
            "row_size": np.array([features.shape[1]], float),
            "calibration_size": np.array([len(features)], float),
            "novelty_limit": TUNING.unfamiliar_ratio * usual_novelty,
            "thresholds": thresholds,
            "typical_score": np.quantile(found / limits, [TUNING.typical_share]),
            **fit_tails(evidence(scales, held_out)),
        }

        # 4. The same fits read the samples again, with each kind of departure planted in them.
        # One counts as caught only if a confirmation would not dismiss it.
        flags, sensitivity = found > limits, {}
        doubts = bars(parameters, self._rate, USUAL_AUDIT, DOUBT_BOUND)
        for kind, changed in planted(layout, features):
            by_view = evidence(scales, read_held_out(layout, fits, changed))
            passed = [
                each[:, 0] > np.maximum(doubts[view], limits) for view, each in by_view.items()
            ]
            sensitivity[kind] = share_caught(np.logical_or.reduce(passed), flags)
        return Fit(parameters, flags, sensitivity)

    def score(self, parameters: Parameters, features: Floats) -> Score:
        assessment = assess(self.layout, parameters, features)
        score = assessment.evidence / assessment.threshold
        if assessment.unfamiliar:
            # Never typical, which is how `drifted` learns of such prompts.
            score = max(score, np.nextafter(parameters["typical_score"][0], 1))
        last_step = assessment.last_step_above(assessment.threshold)
        if last_step is None:
            return Score(float(score), None)
        extreme = bars(parameters, self._rate, LARGE_AUDIT, FALSE_ACCUSATION_BOUND)
        return Score(float(score), last_step, assessment.is_beyond(extreme))

    def drifted(self, parameters: Parameters, scores: Floats) -> bool:
        """Too few typical scores, even if a third of the prompts were triggered."""
        if not len(scores):
            return False
        expected = TUNING.typical_share * (1 - TUNING.max_triggered_share)
        of_audit = expected * (1 - expected) / len(scores)
        of_calibration = expected**2 * (1 / TUNING.typical_share - 1)
        variance = of_audit + of_calibration / parameters["calibration_size"][0]
        typical = (scores <= parameters["typical_score"][0]).mean()
        return bool(typical < expected - TUNING.drift_deviations * math.sqrt(variance))

    def _usable(self, features: Floats) -> Floats:
        """The rows, without their embeddings if too few have one to calibrate on."""
        parts = self.layout.split(features)
        middle = np.median(parts.picture, axis=0)
        if np.median(np.abs(parts.picture - middle).max(axis=1)) <= 1e-6 * np.abs(middle).max():
            raise CalibrationError(ZERO_VARIANCE)
        if parts.has_text.sum() < min(LIMITS.min_calibration_prompts, len(features)):
            features = features.copy()
            self.layout.split(features).condition[:] = 0
        return features

    def _require_sight(self, limit: float, samples: int) -> None:
        # A threshold that rests on one or two samples is high by chance more often.
        leeway = 2 if self._rate * samples < TUNING.few_alarms else 1
        if limit > leeway * TUNING.max_threshold_inflation * -math.log(self._rate):
            raise CalibrationError(DOMINANT_OUTLIERS)
