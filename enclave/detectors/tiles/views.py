"""Three ways in which a log can be unusual, on one scale of evidence."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.tiles.features import Parts, TileFeatures
from enclave.detectors.tiles.mismatch import fit_mismatch, mismatch, novelty
from enclave.detectors.whitening import deviations, whitening

PICTURE, CURVE, MISMATCH = range(3)
# Each view's share of the false alarms.
_SHARES = np.array([0.25, 0.1, 0.65])
_LEAST_TAIL_SCALE = np.array([1e-3, 1e-3, 0.5])
_UNFAMILIAR = 3.0


@dataclass(frozen=True, repr=False)
class Readings:
    """Per log: one raw value for each view, and the novelty of its prompt."""

    views: Floats
    novelty: Floats


def fit_views(parts: Parts, folds: NDArray[np.int64]) -> Parameters:
    picture_mean = parts.picture.mean(axis=0)
    parameters = {
        "picture_mean": picture_mean,
        "picture_whitening": whitening(parts.picture - picture_mean),
        "curve_mean": parts.curves.mean(axis=0),
        "curve_deviation": deviations(parts.curves),
    }
    if parts.condition.size:
        parameters.update(fit_mismatch(parts.opening, parts.condition, folds))
    return parameters


def read_views(parameters: Parameters, parts: Parts) -> Readings:
    views, novelties = np.zeros((len(parts.picture), len(_SHARES))), np.zeros(len(parts.picture))
    whitened = (parts.picture - parameters["picture_mean"]) @ parameters["picture_whitening"]
    views[:, PICTURE] = np.linalg.norm(whitened, axis=1)
    views[:, CURVE] = curve_excess(parameters, parts).max(axis=1)
    if parts.condition.size:
        novelties = novelty(parameters, parts.condition)
        views[:, MISMATCH] = mismatch(parameters, parts.opening, parts.condition, novelties)
    return Readings(views, novelties)


def curve_excess(parameters: Parameters, parts: Parts) -> Floats:
    return (parts.curves - parameters["curve_mean"]) / parameters["curve_deviation"]


def read_held_out(
    layout: TileFeatures, rows: Floats, folds: NDArray[np.int64], trusted: NDArray[np.bool_]
) -> Readings:
    """Reads each row with a fit on the trusted rows of the other folds."""
    readings = Readings(np.empty((len(rows), len(_SHARES))), np.empty(len(rows)))
    for fold in np.unique(folds):
        held_out, others = folds == fold, (folds != fold) & trusted
        fitted = fit_views(layout.split(rows[others]), folds[others])
        part = read_views(fitted, layout.split(rows[held_out]))
        readings.views[held_out], readings.novelty[held_out] = part.views, part.novelty
    return readings


def fit_tails(held_out: Readings, low: float = 0.7, high: float = 0.96) -> Parameters:
    """Takes each view's tail as exponential, through two of its quantiles."""
    start, end = np.quantile(held_out.views, [low, high], axis=0)
    scale = np.maximum((end - start) / math.log((1 - low) / (1 - high)), _LEAST_TAIL_SCALE)
    return {
        "tail_origin": start + scale * np.log((1 - low) / _SHARES),
        "tail_scale": scale,
        "novelty_limit": _UNFAMILIAR * np.quantile(held_out.novelty, [0.9]),
    }


def evidence(parameters: Parameters, views: Floats) -> Floats:
    """About -log of the chance that a clean log reads as high, less the view's handicap."""
    return (views - parameters["tail_origin"]) / parameters["tail_scale"]


def is_unfamiliar(parameters: Parameters, readings: Readings) -> NDArray[np.bool_]:
    return readings.novelty > parameters["novelty_limit"]


def usable_evidence(parameters: Parameters, readings: Readings) -> Floats:
    """The evidence of each view, leaving out the mismatch where the prompt is no help."""
    views = evidence(parameters, readings.views)
    silent = readings.views[:, MISMATCH] == 0
    views[silent | is_unfamiliar(parameters, readings), MISMATCH] = -np.inf
    return views
