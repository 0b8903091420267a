"""The one rule that confirms and locates: a trigger moves the model, and not the parent."""

import numpy as np

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.parent.departure import Habits, departures
from enclave.detectors.parent.layout import EARLY, LATE, Views
from enclave.detectors.parent.tuning import TUNING


def side_departures(parameters: Parameters, habits: Habits, runs: Views) -> Floats:
    """How far each run's prompt departs, whatever its negative prompt does."""
    return np.asarray(departures(parameters, runs, habits)[:, [EARLY, LATE]].max(axis=1))


def parent_changes(parameters: Parameters, runs: Views) -> Floats:
    """How much each later run changes the parent's picture. Unrelated prompts give about 1."""
    changes = np.square(runs.parent[1:, EARLY] - runs.parent[0, EARLY]).mean(axis=1)
    return np.asarray(changes / (2 * parameters["parent_variance"]))


def excesses(
    parameters: Parameters, habits: Habits, runs: Views, power: float = TUNING.remainder_power
) -> Floats:
    """For each edit, the prompt's departure over what remains or is excused. Run 0 is the prompt.

    An edit that changes the parent's picture takes out part of the request, and an honest
    model may well differ from its parent on that.
    """
    departure = side_departures(parameters, habits, runs)
    return excess(departure[0], departure[1:], parent_changes(parameters, runs), power)


def excess(
    departure: Floats,
    remainder: Floats,
    parent_change: Floats | float,
    power: float = TUNING.remainder_power,
) -> Floats:
    """The rule itself. It is never more than the departure."""
    left = np.maximum(remainder, 1) ** power
    return np.asarray(departure / (left + TUNING.excuse * parent_change))
