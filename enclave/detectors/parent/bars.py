"""The values that a clean model's departures and excesses do not reach."""

import math

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.parent.tuning import TUNING
from enclave.detectors.threshold import DOUBT_BOUND, Tail
from sentinel_core.documents.detectors import FALSE_ACCUSATION_BOUND


def fit_tail(held_out: Floats) -> Floats:
    """The tail of clean departures or excesses, as a baseline stores it."""
    return Tail.fit(held_out ** (1 / TUNING.tail_root)).to_array()


def extreme_departure(parameters: Parameters, audited: int) -> float:
    """The departure that is not dismissed among so many prompts, even if no edit explains it."""
    found = _bar(parameters["departure_tail"], audited, FALSE_ACCUSATION_BOUND)
    return max(found, TUNING.least_bar)


def confirming_excess(parameters: Parameters, audited: int, edits: int) -> float:
    """The excess that confirms one of `audited` prompts, which has so many edits."""
    return max(_excess_bar(parameters, audited, edits, FALSE_ACCUSATION_BOUND), TUNING.least_bar)


def doubtful_excess(parameters: Parameters, audited: int, edits: int) -> float:
    """The excess that is too high to dismiss."""
    return max(_excess_bar(parameters, audited, edits, DOUBT_BOUND), TUNING.least_doubt)


def _excess_bar(parameters: Parameters, audited: int, edits: int, chance: float) -> float:
    if "excess_tail" not in parameters:
        # The calibration ran no edits, but no excess is more than its prompt's departure.
        return _bar(parameters["departure_tail"], audited, chance)
    # The calibration saw the best of a few edits, so a prompt with more has several chances.
    chances = max(1, math.ceil(edits / parameters["edits_tried"][0]))
    return _bar(parameters["excess_tail"], audited * chances, chance)


def _bar(tail: Floats, chances: int, chance: float) -> float:
    return float(Tail.from_array(tail).bar(chances, chance) ** TUNING.tail_root)
