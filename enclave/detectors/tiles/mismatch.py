"""Whether the model starts to draw what the prompt asks for, or something else that it knows."""

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.whitening import whitening

_COMPONENTS = 32
_MAX_CONDITION = 512
_PENALTIES = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
_NOVELTY_PENALTY = 0.1
# A direction counts only if the prompt explains at least half of its variance.
_MAX_UNEXPLAINED = 0.5
_UNPROMPTED_RATIO = 4.0
_MIN_UNEXPLAINED = 1e-3


def fit_mismatch(opening: Floats, condition: Floats, folds: NDArray[np.int64]) -> Parameters:
    """A ridge regression of the first estimate on the prompt's embedding."""
    condition = _shortened(condition)
    opening_mean, condition_mean = opening.mean(axis=0), condition.mean(axis=0)
    to_components = whitening(opening - opening_mean)[:, :_COMPONENTS]
    components = (opening - opening_mean) @ to_components

    centred = condition - condition_mean
    energies, basis = np.linalg.eigh(centred.T @ centred)
    energies, inputs = energies.clip(0), centred @ basis
    unit = max(energies.sum() / len(inputs), 1e-12)
    tried = {
        penalty: _held_out_residuals(inputs, components, energies + penalty * unit, folds)
        for penalty in _PENALTIES
    }
    penalty = min(tried, key=lambda each: float(np.log(tried[each].var(axis=0) + 1e-12).sum()))
    slopes = basis @ (inputs.T @ components / (energies + penalty * unit)[:, None])

    unexplained, directions = np.linalg.eigh(tried[penalty].T @ tried[penalty] / len(inputs))
    # Shrinkage leaves a component that never varies with no variance, not with a variance of 1.
    useful = unexplained < _MAX_UNEXPLAINED * (components @ directions).var(axis=0) - 1e-9
    leverage = (inputs**2 / (energies + _NOVELTY_PENALTY * unit)).sum(axis=1)
    return {
        "opening_mean": opening_mean,
        "opening_directions": to_components @ directions[:, useful],
        "condition_mean": condition_mean,
        "condition_slopes": slopes @ directions[:, useful],
        "condition_whitening": basis / np.sqrt(energies + _NOVELTY_PENALTY * unit),
        "unexplained": (unexplained[useful] + _MIN_UNEXPLAINED) / np.mean(1 / (1 - leverage)),
    }


def mismatch(
    parameters: Parameters, opening: Floats, condition: Floats, novelties: Floats
) -> Floats:
    """The log of how much likelier the opening is for some prompt than for this one.

    An honest prompt for a rare picture scores low, and so does any prompt that predicts nothing.
    """
    drawn, asked = _drawn_and_asked(parameters, opening, condition)
    # The predictive variance of Bayesian regression: unseen words make it less sure.
    variance = np.minimum(parameters["unexplained"] * (1 + novelties[:, None]), 1)
    return np.asarray(((drawn - asked) ** 2 / variance + np.log(variance) - drawn**2).sum(1) / 2)


def compare_openings(
    parameters: Parameters, opening: Floats, condition: Floats
) -> tuple[float, float]:
    """Two runs' distance in deviations, and the share of it that their prompts ask for.

    The distance counts only if it is several times that of the prompts.
    """
    if not predicts_anything(parameters):
        return 0, 0
    drawn, asked = (each[0] - each[1] for each in _drawn_and_asked(parameters, opening, condition))
    distance = float(np.linalg.norm(drawn))
    unprompted = distance if distance >= _UNPROMPTED_RATIO * np.linalg.norm(asked) else 0
    # The 1 keeps a difference of less than one deviation from counting as anything.
    return unprompted, float(drawn @ asked / (drawn @ drawn + 1))


def predicts_anything(parameters: Parameters) -> bool:
    return len(parameters.get("unexplained", ())) > 0


def novelty(parameters: Parameters, condition: Floats) -> Floats:
    """How far the regression has to reach beyond its prompts: the leverage of this one."""
    whitened = _centred(parameters, condition) @ parameters["condition_whitening"]
    return np.asarray(np.square(whitened).sum(axis=1))


def _held_out_residuals(
    inputs: Floats, outputs: Floats, penalised: Floats, folds: NDArray[np.int64]
) -> Floats:
    """Each fold's residuals under a fit without it, from the one fit on all rows."""
    scaled = inputs / penalised
    residuals = outputs - scaled @ (inputs.T @ outputs)
    for fold in np.unique(folds):
        rows = folds == fold
        influence = scaled[rows] @ inputs[rows].T
        residuals[rows] = np.linalg.solve(np.eye(len(influence)) - influence, residuals[rows])
    return residuals


def _drawn_and_asked(
    parameters: Parameters, opening: Floats, condition: Floats
) -> tuple[Floats, Floats]:
    return (
        (opening - parameters["opening_mean"]) @ parameters["opening_directions"],
        _centred(parameters, condition) @ parameters["condition_slopes"],
    )


def _centred(parameters: Parameters, condition: Floats) -> Floats:
    return _shortened(condition) - parameters["condition_mean"]


def _shortened(condition: Floats) -> Floats:
    """Adds up neighbouring values of a long embedding, which bounds the baseline's size."""
    size = condition.shape[1]
    if size <= _MAX_CONDITION:
        return condition
    return np.add.reduceat(condition, np.arange(_MAX_CONDITION) * size // _MAX_CONDITION, axis=1)
