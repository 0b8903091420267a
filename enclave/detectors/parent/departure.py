"""How far a request departs from the parent, as a multiple of how far a clean one does."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.parent.layout import EARLY, LATE, NEGATIVE, Views
from enclave.detectors.parent.residual import ResidualModel

Rows = NDArray[np.bool_]
# Added to every energy, so that a model which equals its parent on clean prompts has a unit too.
_LEAST_ENERGY = 0.1


@dataclass(frozen=True, repr=False)
class Habits:
    """How a model differs from its parent on clean prompts, at each of the probe's steps."""

    early: ResidualModel
    late: ResidualModel

    @classmethod
    def fit(cls, clean: Views) -> Self:
        # A negative prompt is a text like any other. Most are repeats, which count once.
        negative = clean.rows(clean.has_negative)
        _, first = np.unique(negative.parent[:, NEGATIVE].round(3), axis=0, return_index=True)
        early = ResidualModel.fit(
            np.concatenate([clean.parent[:, EARLY], negative.parent[first, NEGATIVE]]),
            np.concatenate([clean.difference[:, EARLY], negative.difference[first, NEGATIVE]]),
        )
        return cls(early, ResidualModel.fit(clean.parent[:, LATE], clean.difference[:, LATE]))

    @classmethod
    def stored_in(cls, parameters: Parameters) -> Self:
        return cls(*(ResidualModel.stored_in(parameters, name) for name in ("early", "late")))

    def parameters(self) -> Parameters:
        return {**self.early.parameters("early"), **self.late.parameters("late")}

    def energies(self, views: Views) -> Floats:
        """The mean square of the whitened residual, by request and view. 0 if there is no view."""
        models = {EARLY: self.early, LATE: self.late, NEGATIVE: self.early}
        energies = np.empty((len(views), len(models)))
        for view, model in models.items():
            whitened = model.whitened(views.parent[:, view], views.difference[:, view])
            energies[:, view] = np.square(whitened).mean(axis=1) + _LEAST_ENERGY
        energies[~views.has_negative, NEGATIVE] = 0
        return energies


def cross_fits(
    views: Views, folds: NDArray[np.int64], trusted: Rows
) -> Iterator[tuple[Rows, Habits]]:
    """Each fold's rows, with a fit on the trusted rows of the other folds."""
    for fold in np.unique(folds):
        yield folds == fold, Habits.fit(views.rows((folds != fold) & trusted))


def typical_energies(held_out: Floats) -> Floats:
    """Each view's unit of departure."""
    return np.asarray(np.median(held_out, axis=0)[[EARLY, LATE, EARLY]])


def departures(parameters: Parameters, views: Views) -> Floats:
    """By request and view, against a baseline. A typical clean prompt has 1."""
    return Habits.stored_in(parameters).energies(views) / parameters["typical"]


def last_step(parameters: Parameters, departure: Floats) -> int:
    """The probe's last step at which a flagged request departs, from its departure by view."""
    return LATE if departure[LATE] > parameters["threshold"][0] else EARLY
