"""What is left of a model's difference from its parent once its honest habits are taken out.

1. A ridge regression predicts the difference from the parent's estimate, which absorbs a style.
2. The size of the rest shows another picture, which differs just where honest ones vary most.
3. Whitened, it shows a small change in a place where honest ones never fall, such as a patch.
"""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.parent.tuning import TUNING


@dataclass(frozen=True, repr=False)
class ResidualModel:
    """Both maps are of low rank, which keeps a baseline small."""

    parent_mean: Floats
    difference_mean: Floats
    inputs: Floats
    outputs: Floats
    deviations: Floats
    directions: Floats
    damping: Floats
    usual_size: Floats

    @classmethod
    def fit(cls, parent: Floats, difference: Floats) -> Self:
        means = parent.mean(axis=0), difference.mean(axis=0)
        parent, difference = parent - means[0], difference - means[1]
        variance = np.square(parent).mean()

        inputs, energies = _principal(parent)
        scores = parent @ inputs
        weighted = scores / (energies + TUNING.ridge * variance)
        outputs = weighted.T @ difference
        # As if each sample had been left out, since the fit flatters its own.
        leverage = (weighted * scores).sum(axis=1, keepdims=True)
        residual = (difference - scores @ outputs) / (1 - leverage)

        spread = np.square(residual).mean(axis=0)
        floor = TUNING.resolution**2 * variance
        deviations = np.sqrt(spread + TUNING.shrinkage * spread.mean() + floor)
        directions, energies = _principal(residual / deviations)
        variances = energies / len(residual)
        unseen = np.square(residual / deviations).mean() - variances.sum() / len(spread)
        rest = max(unseen, 0) + TUNING.shrinkage
        damping = 1 - np.sqrt(rest / (variances + rest))
        size = np.array([spread.mean() + floor])
        return cls(*means, inputs, outputs, deviations * np.sqrt(rest), directions, damping, size)

    @classmethod
    def stored_in(cls, parameters: Parameters, name: str) -> Self:
        return cls(*(parameters[f"{name}_{each.name}"] for each in fields(cls)))

    def parameters(self, name: str) -> Parameters:
        return {f"{name}_{part}": values.astype(np.float32) for part, values in vars(self).items()}

    def energies(self, parent: Floats, difference: Floats, shape: tuple[int, ...]) -> Floats:
        """Each row's mean square: over the whole picture, and whitened over its worst region."""
        expected = self.difference_mean + (parent - self.parent_mean) @ self.inputs @ self.outputs
        residual = difference - expected
        whole = np.square(residual).mean(axis=1) / self.usual_size

        # This whitening leaves each value in its place in the picture.
        scaled = residual / self.deviations
        whitened = scaled - (scaled @ self.directions * self.damping) @ self.directions.T
        by_place = np.square(whitened).reshape(-1, *shape).mean(axis=1)
        height, width = (max(1, round(TUNING.region_side * side)) for side in shape[1:])
        regions = sliding_window_view(by_place, (height, width), axis=(1, 2)).mean(axis=(3, 4))
        return np.stack([whole, regions.max(axis=(1, 2))], axis=1)


def _principal(rows: Floats) -> tuple[Floats, Floats]:
    """The directions of most variance, as columns, and the rows' sum of squares along each."""
    tall = len(rows) >= rows.shape[1]
    energies, vectors = np.linalg.eigh(rows.T @ rows if tall else rows @ rows.T)
    kept = np.flatnonzero(energies > 1e-10 * energies[-1])[-TUNING.rank :]
    energies, vectors = energies[kept], vectors[:, kept]
    return (vectors if tall else rows.T @ vectors / np.sqrt(energies)), energies
