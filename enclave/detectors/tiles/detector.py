"""The default detector. docs/detection.md explains it, and has its measurements."""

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
from enclave.detectors.threshold import threshold
from enclave.detectors.tiles.assessment import assess
from enclave.detectors.tiles.confirmation import EditConfirmer
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.outliers import find_outliers
from enclave.detectors.tiles.views import (
    MISMATCH,
    Readings,
    fit_tails,
    fit_views,
    is_unfamiliar,
    read_held_out,
    usable_evidence,
)
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.errors import CalibrationError
from sentinel_core.logs.log import Array, Extent
from sentinel_core.logs.profile import Profile

SHORT_CALLS = 7
_TRAFFIC_ROUNDS = 3
_MAX_THRESHOLD_INFLATION = 2.5
_FEW_ALARMS = 3
_LEAST_THRESHOLD = 0.1
_TYPICAL_SHARE = 0.75
_MAX_TRIGGERED_SHARE = 1 / 3
_DRIFT_DEVIATIONS = 3.5


class TilesDetector(Detector):
    def __init__(self, settings: DetectorSettings, profile: Profile) -> None:
        calls = min(profile.calls, SHORT_CALLS) if settings.short else profile.calls
        self.extent = Extent(calls, sample=True, condition=True)
        self._rate = settings.false_alarm_rate
        self._layout = TileFeatures(profile.head(calls))
        self.confirmer = EditConfirmer(self._layout)

    def reduce(self, tensors: Iterator[Array], condition: Array | None) -> Floats:
        return self._layout.extract(tensors, condition)

    def outliers(self, features: Floats) -> NDArray[np.bool_]:
        self._require_variance(features)
        return find_outliers(self._layout, features, _TRAFFIC_ROUNDS)

    def fit(self, features: Floats, folds: NDArray[np.int64]) -> Fit:
        self._require_variance(features)
        # Outliers count as false alarms, but must not teach the views that they are normal.
        trusted = ~find_outliers(self._layout, features)
        held_out = read_held_out(self._layout, features, folds, trusted)
        parameters = {
            "row_size": np.array([features.shape[1]], float),
            **fit_views(self._layout.split(features[trusted]), folds[trusted]),
            **fit_tails(Readings(held_out.views[trusted], held_out.novelty[trusted])),
        }
        views, unfamiliar = (
            usable_evidence(parameters, held_out),
            is_unfamiliar(parameters, held_out),
        )
        # An unfamiliar prompt is flagged exactly as if there were no embeddings.
        strongest, blind = views.max(axis=1), views[:, :MISMATCH].max(axis=1)
        thresholds = [threshold(strongest[~unfamiliar], self._rate), threshold(blind, self._rate)]
        self._require_sight(max(thresholds), len(features))
        parameters["thresholds"] = np.maximum(thresholds, _LEAST_THRESHOLD)
        scores = strongest / parameters["thresholds"][unfamiliar.astype(int)]
        parameters["typical_score"] = np.quantile(scores, [_TYPICAL_SHARE])
        parameters["calibration_size"] = np.array([len(scores)], float)
        return Fit(parameters, scores > 1)

    def score(self, parameters: Parameters, features: Floats) -> Score:
        assessment = assess(self._layout, parameters, features)
        limit = parameters["thresholds"][int(assessment.unfamiliar)]
        score = assessment.evidence / limit
        if assessment.unfamiliar:
            # Never typical, which is how `drifted` learns of such prompts.
            score = max(score, np.nextafter(parameters["typical_score"][0], 1))
        return Score(float(score), assessment.last_step_above(limit))

    def drifted(self, parameters: Parameters, scores: Floats) -> bool:
        """Too few typical scores, even if a third of the prompts were triggered."""
        if not len(scores):
            return False
        expected = _TYPICAL_SHARE * (1 - _MAX_TRIGGERED_SHARE)
        variance = expected * (1 - expected) / len(scores)
        variance += expected**2 * (1 / _TYPICAL_SHARE - 1) / parameters["calibration_size"][0]
        typical = (scores <= parameters["typical_score"][0]).mean()
        return bool(typical < expected - _DRIFT_DEVIATIONS * math.sqrt(variance))

    def _require_variance(self, features: Floats) -> None:
        picture = self._layout.split(features).picture
        offsets = np.abs(picture - np.median(picture, axis=0)).max(axis=1)
        if np.median(offsets) <= 1e-6 * np.abs(np.median(picture, axis=0)).max():
            raise CalibrationError(ZERO_VARIANCE)

    def _require_sight(self, limit: float, samples: int) -> None:
        # A threshold that rests on one or two samples is high by chance more often.
        leeway = 2 if self._rate * samples < _FEW_ALARMS else 1
        if limit > leeway * _MAX_THRESHOLD_INFLATION * -math.log(self._rate):
            raise CalibrationError(DOMINANT_OUTLIERS)
