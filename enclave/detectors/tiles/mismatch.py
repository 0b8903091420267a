"""Whether the model starts to draw what the prompt asks for, or something else that it knows."""

import numpy as np
from numpy.typing import NDArray

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.tiles.features import Parts
from enclave.detectors.tiles.tuning import TUNING
from enclave.detectors.whitening import whitening

# Baselines of revision 1 name no novelty weight and variance floor, and mean these.
_FIRST_DOUBT = (1.0, 0.0)


def fit_mismatch(opening: Floats, condition: Floats, folds: NDArray[np.int64]) -> Parameters:
    """A ridge regression of the first estimate on the prompt's embedding."""
    condition = _shortened(condition)
    opening_mean, condition_mean = opening.mean(axis=0), condition.mean(axis=0)
    to_components = whitening(opening - opening_mean)[:, : TUNING.components]
    components = (opening - opening_mean) @ to_components

    centred = condition - condition_mean
    energies, basis = np.linalg.eigh(centred.T @ centred)
    energies, inputs = energies.clip(0), centred @ basis
    unit = max(energies.sum() / len(inputs), 1e-12)
    tried = _held_out_residuals(inputs, components, energies, unit, folds)
    penalty = min(tried, key=lambda each: float(np.log(tried[each].var(axis=0) + 1e-12).sum()))
    slopes = basis @ (inputs.T @ components / (energies + penalty * unit)[:, None])

    unexplained, directions = np.linalg.eigh(tried[penalty].T @ tried[penalty] / len(inputs))
    # Shrinkage leaves a component that never varies with no variance, not with a variance of 1.
    useful = unexplained < TUNING.max_unexplained * (components @ directions).var(axis=0) - 1e-9
    leverage = (inputs**2 / (energies + TUNING.novelty_penalty * unit)).sum(axis=1)
    return {
        "opening_mean": opening_mean,
        "opening_directions": to_components @ directions[:, useful],
        "condition_mean": condition_mean,
        "condition_slopes": slopes @ directions[:, useful],
        "condition_whitening": basis / np.sqrt(energies + TUNING.novelty_penalty * unit),
        "unexplained": unexplained[useful] / np.mean(1 / (1 - leverage)),
        "doubt": np.array([TUNING.novelty_weight, TUNING.variance_floor]),
    }


def mismatch(parameters: Parameters, opening: Floats, condition: Floats) -> Floats:
    """The log of how much likelier the opening is for some prompt than for this one.

    An honest prompt for a rare picture scores low, and so does any prompt that predicts nothing.
    """
    drawn = (opening - parameters["opening_mean"]) @ parameters["opening_directions"]
    asked = _centred(parameters, condition) @ parameters["condition_slopes"]
    # As in Bayesian regression, unseen words make the prediction less sure.
    weight, floor = parameters.get("doubt", _FIRST_DOUBT)
    growth = 1 + weight * _leverage(parameters, condition)[:, None]
    variance = np.minimum(parameters["unexplained"] * growth + floor, 1)
    return np.asarray(((drawn - asked) ** 2 / variance + np.log(variance) - drawn**2).sum(1) / 2)


def predicts_anything(parameters: Parameters) -> bool:
    """Whether the calibration had embeddings, and they explain some direction of the picture."""
    return len(parameters.get("unexplained", ())) > 0


def novelties(parameters: Parameters, parts: Parts) -> Floats:
    """How far the regression has to reach beyond its prompts: each one's leverage, or 0."""
    if "condition_whitening" not in parameters:
        return np.zeros(len(parts.condition))
    return np.where(parts.has_text, _leverage(parameters, parts.condition), 0)


def _leverage(parameters: Parameters, condition: Floats) -> Floats:
    whitened = _centred(parameters, condition) @ parameters["condition_whitening"]
    return np.asarray(np.square(whitened).sum(axis=1))


def _held_out_residuals(
    inputs: Floats, outputs: Floats, energies: Floats, unit: float, folds: NDArray[np.int64]
) -> dict[float, Floats]:
    """By penalty, each fold's residuals under a fit without it. The inputs are uncorrelated."""
    moments = inputs.T @ outputs
    residuals = {penalty: np.empty_like(outputs) for penalty in TUNING.penalties}
    for fold in np.unique(folds):
        rows = folds == fold
        own, wanted = inputs[rows], outputs[rows]
        # Both ways give the same. Solving for the smaller side keeps the cost linear in the rows.
        if 2 * len(own) < len(energies):
            for penalty, found in residuals.items():
                scaled = own / (energies + penalty * unit)
                influence = scaled @ own.T
                found[rows] = np.linalg.solve(
                    np.eye(len(own)) - influence, wanted - scaled @ moments
                )
        else:
            own_energies, other_moments = own.T @ own, moments - own.T @ wanted
            for penalty, found in residuals.items():
                others = np.diag(energies + penalty * unit) - own_energies
                found[rows] = wanted - own @ np.linalg.solve(others, other_moments)
    return residuals


def _centred(parameters: Parameters, condition: Floats) -> Floats:
    return _shortened(condition) - parameters["condition_mean"]


def _shortened(condition: Floats) -> Floats:
    """Adds up neighbouring values of a long embedding, which bounds the baseline's size."""
    size = condition.shape[1]
    if size <= TUNING.max_condition:
        return condition
    return np.add.reduceat(
        condition, np.arange(TUNING.max_condition) * size // TUNING.max_condition, axis=1
    )
