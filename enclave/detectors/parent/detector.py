"""The detector that flags a request on which a model departs from its parent."""

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import (
    ZERO_VARIANCE,
    Detector,
    Fit,
    Floats,
    Parameters,
    Score,
)
from enclave.detectors.parent.bars import extreme_departure, fit_tail
from enclave.detectors.parent.confirmation import ExcessConfirmer
from enclave.detectors.parent.departure import (
    Habits,
    cross_fits,
    departures,
    held_out_energies,
    last_step,
    typical_energies,
)
from enclave.detectors.parent.excess import excess
from enclave.detectors.parent.layout import EARLY, LATE, STEPS, Layout, Views
from enclave.detectors.parent.outliers import find_outliers
from enclave.detectors.parent.planting import planted
from enclave.detectors.parent.tuning import TUNING
from enclave.detectors.planting import share_caught
from enclave.detectors.threshold import LARGE_AUDIT, threshold
from sentinel_core.errors import CalibrationError
from sentinel_core.logs.log import Array, Extent
from sentinel_core.logs.profile import Profile

_DRIFT_DEVIATIONS = 3.5
_QUANTILES = np.linspace(0.01, 0.99, 50)


class ParentDetector(Detector):
    """Scores probes: a score is the request's largest departure over the threshold."""

    confirmer: ExcessConfirmer

    def __init__(self, profile: Profile, false_alarm_rate: float) -> None:
        self.extent = Extent(STEPS)
        self.layout = Layout(profile)
        self.confirmer = ExcessConfirmer(self.layout)
        self._rate = false_alarm_rate

    def reduce(self, tensors: Iterator[Array], condition: Array | None) -> Floats:
        return self.layout.features(next(tensors))

    def outliers(self, features: Floats) -> NDArray[np.bool_]:
        return find_outliers(self._varied(features))

    def fit(self, features: Floats, folds: NDArray[np.int64]) -> Fit:
        # 1. Outliers count as false alarms, but must not teach the fit that they are normal.
        views = self._varied(features)
        trusted = ~find_outliers(views)

        # 2. Each sample is measured by a fit that has not seen it.
        fits = list(cross_fits(views, folds, trusted))
        energies = held_out_energies(views, fits)
        typical = typical_energies(energies)
        held_out = (energies / typical).max(axis=(1, 2))

        # 3. The threshold and the tail follow from those measurements.
        limit = math.exp(threshold(np.log(held_out[trusted]), self._rate))
        limit = max(limit, TUNING.least_threshold)
        usual = max(np.quantile(held_out, TUNING.drift_quantile), TUNING.least_threshold)
        parameters = {
            **Habits.fit(views.rows(trusted)).parameters(),
            "typical": typical,
            "parent_variance": views.parent[trusted, EARLY].var(axis=0).mean(keepdims=True),
            "threshold": np.array([limit]),
            "usual_score": np.array([usual / limit]),
            "departure_tail": fit_tail(held_out[trusted]),
        }

        # 4. What is flagged of the planted departures, and the excess of an edit that undoes one.
        flags, sensitivity = held_out > limit, {}
        remainder = (energies / typical)[:, [EARLY, LATE]].max(axis=(1, 2))
        for kind, each in planted(views).items():
            departure = (held_out_energies(each, fits) / typical).max(axis=(1, 2))
            sensitivity[kind] = share_caught(departure > limit, flags)
            found = excess(departure, remainder, 0) * (departure > TUNING.doubtful_score * limit)
            parameters[f"planted_{kind}"] = np.quantile(found, _QUANTILES)
        return Fit(parameters, flags, sensitivity)

    def score(self, parameters: Parameters, features: Floats) -> Score:
        (departure,) = departures(parameters, self.layout.views(features))
        score = float(departure.max() / parameters["threshold"][0])
        if not score > 1:
            return Score(score, None)
        extreme = departure.max() > extreme_departure(parameters, LARGE_AUDIT)
        return Score(score, last_step(parameters, departure), bool(extreme))

    def drifted(self, parameters: Parameters, scores: Floats) -> bool:
        """Most scores are unusual, and by more than chance."""
        unusual = (scores > parameters["usual_score"][0]).sum()
        return bool(2 * unusual > len(scores) + _DRIFT_DEVIATIONS * math.sqrt(len(scores)))

    def _varied(self, features: Floats) -> Views:
        views = self.layout.views(features)
        pictures = views.parent[:, EARLY]
        middle = np.median(pictures, axis=0)
        if np.median(np.abs(pictures - middle).max(axis=1)) <= 1e-5 * np.abs(middle).max():
            raise CalibrationError(ZERO_VARIANCE)
        return views
