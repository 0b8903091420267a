"""Finds triggered samples in calibration traffic, even where they resemble each other."""

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.views import fit_tails, read_held_out, usable_evidence

_FOLDS = 4
_CORE_SHARE = 0.8
_REFINED_SHARE = 0.88
_OUTLIER_EVIDENCE = 8.0


def find_outliers(layout: TileFeatures, rows: Floats, rounds: int = 0) -> NDArray[np.bool_]:
    """What a fit on the least extreme rows finds implausible. Each round refines that core."""
    picture = layout.split(rows).picture
    offsets = np.abs(picture - np.median(picture, axis=0))
    extremity = (offsets / (np.quantile(offsets, _CORE_SHARE, axis=0) + 1e-12)).max(axis=1)
    trusted = extremity <= np.quantile(extremity, _CORE_SHARE)

    # By rank, so that every fold has its share of the core.
    folds = np.argsort(np.argsort(extremity, kind="stable")) % _FOLDS

    def strongest_evidence() -> Floats:
        held_out = read_held_out(layout, rows, folds, trusted)
        return np.asarray(usable_evidence(fit_tails(held_out, 0.5, 0.85), held_out).max(axis=1))

    # Samples with one trigger vouch for each other, and less so with each that leaves the core.
    for _ in range(rounds):
        strongest = strongest_evidence()
        trusted = strongest <= np.quantile(strongest, _REFINED_SHARE)
    if rounds:
        # A core so narrow makes rare but honest samples look worse than they are.
        trusted = strongest_evidence() <= _OUTLIER_EVIDENCE
    return strongest_evidence() > _OUTLIER_EVIDENCE
