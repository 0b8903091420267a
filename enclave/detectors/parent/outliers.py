"""Finds triggered samples in a calibration, even where they resemble each other."""

import math

import numpy as np

from enclave.detectors.parent.departure import Rows, cross_fits, held_out_energies, typical_energies
from enclave.detectors.parent.layout import EARLY, LATE, NEGATIVE, Views
from enclave.detectors.parent.tuning import TUNING

_FOLDS = 4


def find_outliers(views: Views) -> Rows:
    """What a fit on the least unusual rows finds implausible. Each round refines that core."""
    # Samples with one trigger would vouch for each other in a fit, but cannot move a median.
    usual = np.median(views.difference, axis=0)[[EARLY, LATE, EARLY]]
    offsets = np.square(views.difference - usual)
    offsets[~views.has_negative, NEGATIVE] = 0
    scale = np.quantile(offsets, TUNING.core_shares[0], axis=0)[[EARLY, LATE, EARLY]]
    unusual = (offsets / (scale + TUNING.shrinkage * scale.mean() + 1e-12)).mean(axis=2).max(axis=1)

    for share in TUNING.core_shares:
        ranks = np.argsort(np.argsort(unusual, kind="stable"))
        fits = cross_fits(views, ranks % _FOLDS, ranks < share * len(views))
        energies = held_out_energies(views, fits)
        unusual = np.log((energies / typical_energies(energies)).max(axis=(1, 2)))
    middle, high = np.quantile(unusual, [0.5, 0.8])
    distance = max(TUNING.outlier_distance * (high - middle), math.log(TUNING.least_bar))
    return np.asarray(unusual > middle + distance)
