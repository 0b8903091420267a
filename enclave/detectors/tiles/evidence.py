"""The views' readings on one scale: about -log of a clean log's chance to read as high."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.tiles.features import Parts, TileFeatures
from enclave.detectors.tiles.views import SILENT, VIEWS, View

Readings = dict[View, Floats]


@dataclass(frozen=True, repr=False)
class Scale:
    """One view's reading at an evidence of 0, and what it gains with each unit of evidence."""

    origin: float
    unit: float


def fit_views(parts: Parts, folds: NDArray[np.int64]) -> Parameters:
    """The parameters of all views."""
    return {name: each for view in VIEWS for name, each in view.fit(parts, folds).items()}


def read_views(parameters: Parameters, parts: Parts) -> Readings:
    """The readings of all views."""
    return {view: view.read(parameters, parts) for view in VIEWS}


def cross_fits(
    layout: TileFeatures, rows: Floats, folds: NDArray[np.int64], trusted: NDArray[np.bool_]
) -> list[tuple[NDArray[np.bool_], Parameters]]:
    """Each fold's rows, with a fit on the trusted rows of the other folds."""
    fits = []
    for fold in np.unique(folds):
        others = (folds != fold) & trusted
        fits.append((folds == fold, fit_views(layout.split(rows[others]), folds[others])))
    return fits


def read_held_out(
    layout: TileFeatures, fits: Sequence[tuple[NDArray[np.bool_], Parameters]], rows: Floats
) -> Readings:
    """Each row's highest reading in each view, under the fit that has not seen it."""
    readings = {view: np.empty((len(rows), 1)) for view in VIEWS}
    for held_out, fitted in fits:
        for view, values in read_views(fitted, layout.split(rows[held_out])).items():
            readings[view][held_out] = values.max(axis=1, keepdims=True)
    return readings


def fit_scales(held_out: Readings, quantiles: tuple[float, float]) -> Parameters:
    """Takes each view's tail as exponential, through two of its quantiles."""
    low, high = quantiles
    origins, units = [], []
    for view in VIEWS:
        heard = held_out[view][held_out[view] != SILENT]
        start, end = np.quantile(heard, quantiles) if len(heard) else (0, 0)
        units.append(max((end - start) / math.log((1 - low) / (1 - high)), view.least_scale))
        origins.append(start + units[-1] * math.log((1 - low) / view.share))
    return {"tail_origin": np.array(origins), "tail_scale": np.array(units)}


def scales(parameters: Parameters) -> dict[View, Scale]:
    """What `fit_scales` stored, by view."""
    stored = map(Scale, parameters["tail_origin"], parameters["tail_scale"])
    return dict(zip(VIEWS, stored, strict=True))


def evidence(parameters: Parameters, readings: Readings) -> Readings:
    """The readings as evidence. A view with a small share of the false alarms is handicapped."""
    scale = scales(parameters)
    return {view: (each - scale[view].origin) / scale[view].unit for view, each in readings.items()}


def strongest(parameters: Parameters, readings: Readings) -> Floats:
    """Each log's highest evidence."""
    return np.asarray(np.hstack([*evidence(parameters, readings).values()]).max(axis=1))


def without_prompt(readings: Readings) -> Readings:
    """The readings that remain where a prompt's embedding is no help."""
    return {view: each for view, each in readings.items() if not view.needs_prompt}
