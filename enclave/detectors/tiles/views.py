"""The three ways in which a log can be unusual."""

from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.threshold import TAIL_SHARE
from enclave.detectors.tiles.features import Parts
from enclave.detectors.tiles.mismatch import fit_mismatch, mismatch, predicts_anything
from enclave.detectors.whitening import deviations, whitening

# The reading of a view that has nothing to say about a log.
SILENT = -np.inf


class View(Protocol):
    """One measure of how unusual a log is, with its `share` of the false alarms."""

    name: str
    share: float
    needs_prompt: bool = False
    # The least spread that its readings are taken to have.
    least_scale: float = 1e-3
    # The share of its highest clean readings that its tail is fitted on.
    tail_share: float = TAIL_SHARE

    def fit(self, parts: Parts, folds: NDArray[np.int64]) -> Parameters:
        """What it learns from clean logs."""

    def read(self, parameters: Parameters, parts: Parts) -> Floats:
        """A row for each log, with a reading for each pair of calls or one for them all."""


class PictureView(View):
    """The Mahalanobis distance of the estimates' level, contrast and change, tile by tile."""

    name, share = "picture", 0.25
    # A distance over many features is about normal, so its tail may be fitted on more samples.
    tail_share = 0.5

    def fit(self, parts: Parts, folds: NDArray[np.int64]) -> Parameters:
        mean = parts.picture.mean(axis=0)
        return {"picture_mean": mean, "picture_whitening": whitening(parts.picture - mean)}

    def read(self, parameters: Parameters, parts: Parts) -> Floats:
        whitened = (parts.picture - parameters["picture_mean"]) @ parameters["picture_whitening"]
        return np.asarray(np.linalg.norm(whitened, axis=1, keepdims=True))


class CurveView(View):
    """The paper's signal: the change between two steps, in deviations above its mean."""

    name, share = "curve", 0.1

    def fit(self, parts: Parts, folds: NDArray[np.int64]) -> Parameters:
        return {
            "curve_mean": parts.curves.mean(axis=0),
            "curve_deviation": deviations(parts.curves),
        }

    def read(self, parameters: Parameters, parts: Parts) -> Floats:
        excess = (parts.curves - parameters["curve_mean"]) / parameters["curve_deviation"]
        return np.asarray(excess.reshape(len(excess), -1, parts.pairs).max(axis=1))


class MismatchView(View):
    """How badly the first estimate fits the prompt's embedding."""

    name, share = "mismatch", 0.65
    needs_prompt = True
    least_scale = 0.5

    def fit(self, parts: Parts, folds: NDArray[np.int64]) -> Parameters:
        known = parts.has_text
        if len(np.unique(folds[known])) < 2:
            return {}
        return fit_mismatch(parts.opening[known], parts.condition[known], folds[known])

    def read(self, parameters: Parameters, parts: Parts) -> Floats:
        if not predicts_anything(parameters):
            return np.full((len(parts.opening), 1), SILENT)
        readings = mismatch(parameters, parts.opening, parts.condition)
        return np.where(parts.has_text, readings, SILENT)[:, None]


PICTURE, CURVE, MISMATCH = PictureView(), CurveView(), MismatchView()
# Baselines store each view's scale in this order, so a new view goes last.
VIEWS: tuple[View, ...] = (PICTURE, CURVE, MISMATCH)
