"""Tells a trigger from a prompt that is merely odd.

1. Each side of the request is run alone. One that departs too little to raise doubt is done with,
   since no edit's excess can be more than the departure.
2. Its edits are run. An excess above the bar confirms the flag, if the side scores well above 1.
3. Otherwise it is unresolved if an excess is doubtful or a departure extreme, and dismissed if not.
"""

import hashlib
from collections.abc import Mapping, Sequence
from itertools import compress

import numpy as np

from enclave.detectors.base import ConfirmationResult, Confirmer, Floats, Parameters, PlannedRun
from enclave.detectors.parent.bars import (
    confirming_excess,
    doubtful_excess,
    extreme_departure,
    fit_tail,
)
from enclave.detectors.parent.departure import Habits, cross_fits, departures, last_step
from enclave.detectors.parent.excess import excesses, side_departures
from enclave.detectors.parent.layout import Layout
from enclave.detectors.parent.outliers import find_outliers
from enclave.detectors.parent.sides import sides
from enclave.detectors.parent.tuning import TUNING
from enclave.detectors.threshold import USUAL_AUDIT
from sentinel_core.documents.detectors import Departure

_FOLDS = 10
_LEAST_EXAMPLES = 20
# Of a prompt of ten words.
_USUAL_EDITS = 24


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
        edits = sum(len(side) - 1 for side in positions)
        doubt = doubtful_excess(parameters, audited, edits)
        extreme, unresolved = extreme_departure(parameters, audited), False
        for side, given in zip(positions, sides(prompt), strict=True):
            # 1.
            alone = self._layout.views(features[side[0]])
            (departure,) = side_departures(parameters, habits, alone)
            step = last_step(parameters, departures(parameters, alone)[0])
            if given.embeddings and departure > TUNING.caution * extreme:
                return ConfirmationResult(last_step=step)
            unresolved |= bool(departure > extreme)
            score = departure / parameters["threshold"][0]
            if not (departure > doubt and score > TUNING.doubtful_score) or len(side) == 1:
                continue
            # 2.
            if needs := tuple(each for each in side if each not in features):
                return ConfirmationResult(needs)
            runs = self._layout.views(np.stack([features[each] for each in side]))
            # The departure alone then keeps the bound, so the rest of the prompt may be odd too.
            is_blatant = departure > TUNING.blatant * extreme
            power = TUNING.locating_power if is_blatant else TUNING.remainder_power
            best = excesses(parameters, habits, runs, power).max()
            stands_out = score > TUNING.confirming_score
            if stands_out and best > confirming_excess(parameters, audited, edits):
                return ConfirmationResult(last_step=step)
            unresolved |= bool(best > doubt)
        # 3.
        return ConfirmationResult(unresolved=unresolved)

    def sensitivity(
        self, parameters: Parameters, of_fit: Mapping[Departure, float]
    ) -> Mapping[Departure, float]:
        doubt = doubtful_excess(parameters, USUAL_AUDIT, _USUAL_EDITS)
        return {
            kind: min(flagged, float((parameters[f"planted_{kind}"] > doubt).mean()))
            for kind, flagged in of_fit.items()
        }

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
            for prompt, rows in compress(examples, held_out & trusted):
                by_side = (
                    np.stack([rows[at] for at in side]) for side in _positions(_sampled(prompt))
                )
                found = np.concatenate(
                    [excesses(parameters, habits, self._layout.views(each)) for each in by_side]
                )
                if len(found):
                    best.append(found.max())
                    tried.append(len(found))
        if len(best) < _LEAST_EXAMPLES:
            return {}
        return {
            "excess_tail": fit_tail(np.array(best)),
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
