"""Tells a trigger from a prompt that is merely odd.

1. Each side of the request is run alone. One that departs by less than the bar is done with,
   since no edit's excess can be more than the departure.
2. Its edits are run. An excess above the bar confirms the flag.
3. Otherwise the flag is unresolved if a side's departure is extreme, and dismissed if not.
"""

import hashlib
import math
from collections.abc import Mapping, Sequence

import numpy as np

from enclave.detectors.base import ConfirmationResult, Confirmer, Floats, Parameters, PlannedRun
from enclave.detectors.parent.departure import Habits, cross_fits
from enclave.detectors.parent.excess import excesses, side_departures
from enclave.detectors.parent.layout import STEPS, Layout
from enclave.detectors.parent.outliers import find_outliers
from enclave.detectors.parent.sides import sides
from enclave.detectors.parent.tuning import TUNING
from enclave.detectors.threshold import Tail
from sentinel_core.documents.detectors import FALSE_ACCUSATION_BOUND

# Two steps cannot show where between them a backdoor ends, so the window takes in both.
LAST_STEP = STEPS - 1
_FOLDS = 10
_LEAST_EXAMPLES = 20


def bar(tail: Floats, chances: int) -> float:
    """What no clean value passes in so many chances, but for FALSE_ACCUSATION_BOUND."""
    logarithm = Tail.from_array(tail).bar(chances, FALSE_ACCUSATION_BOUND)
    return max(float(np.exp(logarithm)), TUNING.least_bar)


class ExcessConfirmer(Confirmer):
    """Confirms a flag by the excess of the prompt's edits."""

    calibration_prompts = TUNING.edited_prompts

    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def runs(self, prompt: bytes) -> Sequence[PlannedRun]:
        return [PlannedRun(each, 0) for side in _variants(prompt) for each in side]

    def rule(
        self, parameters: Parameters, prompt: bytes, features: Mapping[int, Floats], audited: int
    ) -> ConfirmationResult:
        habits, positions = Habits.stored_in(parameters), _positions(_variants(prompt))
        if needs := tuple(side[0] for side in positions if side[0] not in features):
            return ConfirmationResult(needs)
        limit = self.bar(parameters, audited, sum(len(side) - 1 for side in positions))
        unresolved = False
        for side in positions:
            (departure,) = side_departures(
                parameters, habits, self._layout.views(features[side[0]])
            )
            unresolved |= bool(departure > bar(parameters["departure_tail"], audited))
            if departure > limit and len(side) > 1:
                if needs := tuple(each for each in side if each not in features):
                    return ConfirmationResult(needs)
                runs = self._layout.views(np.stack([features[each] for each in side]))
                if excesses(parameters, habits, runs).max() > limit:
                    return ConfirmationResult(last_step=LAST_STEP)
        return ConfirmationResult(unresolved=unresolved)

    def bar(self, parameters: Parameters, audited: int, edits: int) -> float:
        """The excess that confirms one of `audited` prompts, which has so many edits."""
        if "excess_tail" not in parameters:
            return math.inf
        # The calibration saw the best of a few edits, so a prompt with more has several chances.
        chances = max(1, math.ceil(edits / parameters["edits_tried"][0]))
        return bar(parameters["excess_tail"], audited * chances)

    def calibration_runs(self, prompt: bytes) -> Sequence[PlannedRun]:
        return [PlannedRun(each, 0) for side in _sampled(prompt) for each in side]

    def calibrate(
        self, parameters: Parameters, examples: Sequence[tuple[bytes, Sequence[Floats]]]
    ) -> Parameters:
        if len(examples) < _LEAST_EXAMPLES:
            return {}
        # The baseline's own fit has seen these prompts, and would make them look too usual.
        whole = self._layout.views(np.stack([rows[0] for _, rows in examples]))
        trusted = ~find_outliers(whole)
        best, tried = [], []
        for held_out, habits in cross_fits(whole, np.arange(len(whole)) % _FOLDS, trusted):
            for prompt, rows in (examples[at] for at in np.flatnonzero(held_out & trusted)):
                by_side = (
                    np.stack([rows[at] for at in side]) for side in _positions(_sampled(prompt))
                )
                found = np.concatenate(
                    [excesses(parameters, habits, self._layout.views(each)) for each in by_side]
                )
                if len(found):
                    best.append(np.log(found.max()))
                    tried.append(len(found))
        if len(best) < _LEAST_EXAMPLES:
            return {}
        return {
            "excess_tail": Tail.fit(np.array(best)).to_array(),
            "edits_tried": np.array([np.mean(tried)]),
        }


def _variants(prompt: bytes) -> list[list[bytes]]:
    """For each side, the prompt that runs it and then its edits. The first is the whole request."""
    variants = [[side.as_prompt(), *map(side.as_prompt, side.changes())] for side in sides(prompt)]
    variants[0][0] = prompt
    return variants


def _sampled(prompt: bytes) -> list[list[bytes]]:
    """As `_variants`, with a few edits that a hash picks from all of them."""
    variants = _variants(prompt)
    edited = [(at, each) for at, side in enumerate(variants) for each in side[1:]]
    edited.sort(key=lambda edit: hashlib.sha256(prompt + edit[1]).digest())
    chosen = edited[: TUNING.runs_per_edited_prompt - len(variants)]
    return [
        [side[0], *(each for of, each in chosen if of == at)] for at, side in enumerate(variants)
    ]


def _positions(variants: Sequence[Sequence[bytes]]) -> list[range]:
    ends = np.cumsum([len(side) for side in variants]).tolist()
    return [range(end - len(side), end) for side, end in zip(variants, ends, strict=True)]
