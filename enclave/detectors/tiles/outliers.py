"""Finds triggered samples in calibration traffic, even where they resemble each other."""

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats
from enclave.detectors.tiles.evidence import cross_fits, fit_scales, read_held_out, strongest
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.tuning import TUNING


def find_outliers(layout: TileFeatures, rows: Floats, rounds: int = 0) -> NDArray[np.bool_]:
    """What a fit on the least extreme rows finds implausible. Each round refines that core."""
    picture = layout.split(rows).picture
    offsets = np.abs(picture - np.median(picture, axis=0))
    extremity = (offsets / (np.quantile(offsets, TUNING.core_share, axis=0) + 1e-12)).max(axis=1)
    trusted = extremity <= np.quantile(extremity, TUNING.core_share)

    # By rank, so that every fold has its share of the core.
    folds = np.argsort(np.argsort(extremity, kind="stable")) % TUNING.outlier_folds

    def strongest_evidence() -> Floats:
        held_out = read_held_out(layout, cross_fits(layout, rows, folds, trusted), rows)
        return strongest(fit_scales(held_out, TUNING.outlier_quantiles), held_out)

    # Samples with one trigger vouch for each other, and less so with each that leaves the core.
    for _ in range(rounds):
        evidence = strongest_evidence()
        trusted = evidence <= np.quantile(evidence, TUNING.refined_share)
    if rounds:
        # A core so narrow makes rare but honest samples look worse than they are.
        trusted = strongest_evidence() <= TUNING.outlier_evidence
    return strongest_evidence() > TUNING.outlier_evidence
