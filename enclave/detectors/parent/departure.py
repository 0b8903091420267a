"""How far a request departs from the parent, as a multiple of how far a clean one does."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.parent.layout import EARLY, LATE, NEGATIVE, VIEWS, Views
from enclave.detectors.parent.residual import ResidualModel
from enclave.detectors.parent.tuning import TUNING

Rows = NDArray[np.bool_]
# Added to every energy, so that a model which equals its parent on clean prompts has a unit too.
_LEAST_ENERGY = 0.1
_MEASURES = 2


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
        """By request, view and the residual's two measures. 0 if there is no view."""
        models = {EARLY: self.early, LATE: self.late, NEGATIVE: self.early}
        by_view = [
            model.energies(views.parent[:, view], views.difference[:, view], views.shape)
            for view, model in models.items()
        ]
        energies = np.stack(by_view, axis=1) + _LEAST_ENERGY
        energies[~views.has_negative, NEGATIVE] = 0
        return energies


def cross_fits(
    views: Views, folds: NDArray[np.int64], trusted: Rows
) -> Iterator[tuple[Rows, Habits]]:
    """Each fold's rows, with a fit on the trusted rows of the other folds."""
    for fold in np.unique(folds):
        yield folds == fold, Habits.fit(views.rows((folds != fold) & trusted))


def held_out_energies(views: Views, fits: Iterable[tuple[Rows, Habits]]) -> Floats:
    """Each row's energies under the fit that has not seen it."""
    energies = np.empty((len(views), len(VIEWS), _MEASURES))
    for rows, habits in fits:
        energies[rows] = habits.energies(views.rows(rows))
    return energies


def typical_energies(held_out: Floats) -> Floats:
    """The unit of departure, for each view and measure."""
    return np.asarray(
        np.median(held_out, axis=0)[[EARLY, LATE, EARLY]] * (1, TUNING.region_handicap)
    )


def departures(parameters: Parameters, views: Views, habits: Habits | None = None) -> Floats:
    """By request and view, against a baseline. A typical clean prompt has about 1.

    `habits` replace the baseline's own, for requests that it was fitted on.
    """
    energies = (habits or Habits.stored_in(parameters)).energies(views)
    return np.asarray((energies / parameters["typical"]).max(axis=2))


def last_step(parameters: Parameters, departure: Floats) -> int:
    """The probe's last step at which a flagged request departs, from its departure by view."""
    return LATE if departure[LATE] > parameters["threshold"][0] else EARLY
