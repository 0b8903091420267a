"""Tells a trigger from a prompt that is merely odd.

An odd prompt is flagged again on fresh seeds, so repetition proves little. What marks a trigger
is that, without a few of its characters, the model draws what the whole prompt asks for.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from statistics import median

import numpy as np

from enclave.detectors.base import ConfirmationResult, Confirmer, Floats, Parameters, PlannedRun
from enclave.detectors.tiles.assessment import Assessment, assess
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.mismatch import compare_openings, predicts_anything
from sentinel_core.logs.prompt import prompt_texts, with_texts
from sentinel_core.text.edits import edits

_SLOTS = range(3)
_FINALISTS = 3

# In units of evidence, so they follow the baseline's tails and not its false-alarm rate.
_PERSISTENT = 9.0
# Without the prompt's help, an honest prompt for a rare picture looks much like a trigger.
_PERSISTENT_WHEN_BLIND = 13.0
# Enough where an edit barely moves the embedding and gives another picture, as in an object swap.
_UNUSUAL = 3.5
_ANOTHER_PICTURE = 3.0
_MAX_REMAINDER = 0.5
_MAX_REQUESTED = 0.15


class EditConfirmer(Confirmer):
    def __init__(self, layout: TileFeatures) -> None:
        self._layout = layout

    def runs(self, prompt: bytes) -> Sequence[PlannedRun]:
        return [
            PlannedRun(with_texts(prompt, {name: variant}), slot)
            for name, text in _texts(prompt).items()
            for variant in (text, *(edit.text for edit in edits(text)))
            for slot in _SLOTS
        ]

    def rule(
        self, parameters: Parameters, prompt: bytes, features: Mapping[int, Floats], audited: int
    ) -> ConfirmationResult:
        start = 0
        for text in _texts(prompt).values():
            size = len(_SLOTS) * (1 + len(edits(text)))
            own = {at - start: row for at, row in features.items() if 0 <= at - start < size}
            result = self._rule_on_text(parameters, size, own)
            if result.needs:
                return ConfirmationResult(tuple(start + each for each in result.needs))
            if result.last_step is not None:
                return result
            start += size
        return ConfirmationResult()

    def _rule_on_text(
        self, parameters: Parameters, size: int, features: Mapping[int, Floats]
    ) -> ConfirmationResult:
        def missing(positions: Iterable[int]) -> tuple[int, ...]:
            return tuple(each for each in positions if each not in features)

        @cache
        def assessed(run: int, prompt_of: int) -> Assessment:
            row = self._layout.with_condition_of(features[run], features[prompt_of])
            return assess(self._layout, parameters, row)

        def typical(runs: int, prompt_of: int) -> float:
            return median(assessed(runs + slot, prompt_of).evidence for slot in _SLOTS)

        def compared(edit: int, slot: int) -> tuple[float, float]:
            pair = self._layout.split(np.stack([features[slot], features[edit + slot]]))
            return compare_openings(parameters, pair.opening, pair.condition)

        # 1. The anomaly shows on most fresh seeds.
        if needs := missing(_SLOTS):
            return ConfirmationResult(needs)
        least = _UNUSUAL if predicts_anything(parameters) else _PERSISTENT_WHEN_BLIND
        anomaly = typical(0, 0)
        if not anomaly > least:
            return ConfirmationResult()

        # 2. One seed picks the edits that come nearest to what the whole prompt asks for. An edit
        # shows nothing if the baseline does not know its like, or if it changes the request.
        edited = range(len(_SLOTS), size, len(_SLOTS))
        if needs := missing(edited):
            return ConfirmationResult(needs)
        candidates = {
            edit: max(assessed(edit, 0).evidence, alone.evidence)
            for edit in edited
            if not (alone := assessed(edit, edit)).unfamiliar
            and compared(edit, 0)[1] <= _MAX_REQUESTED
        }
        finalists = sorted(candidates, key=candidates.__getitem__)[:_FINALISTS]
        if needs := missing(edit + slot for edit in finalists for slot in _SLOTS):
            return ConfirmationResult(needs)

        # 3. The anomaly goes with the runs, whichever of the two prompts they are held against.
        # An edit that only moves the embedding fails this.
        def removes_trigger(edit: int) -> bool:
            distance, requested = np.median([compared(edit, slot) for slot in _SLOTS], axis=0)
            bar = least if distance >= _ANOTHER_PICTURE else max(least, _PERSISTENT)
            return (
                min(anomaly, typical(0, edit)) > bar
                and max(typical(edit, 0), typical(edit, edit)) <= _MAX_REMAINDER * anomaly
                and requested <= _MAX_REQUESTED
            )

        if not any(map(removes_trigger, finalists)):
            return ConfirmationResult()
        steps = [assessed(slot, 0).last_step_above(least) for slot in _SLOTS]
        return ConfirmationResult(last_step=max(step for step in steps if step is not None))


def _texts(prompt: bytes) -> dict[str, str]:
    return {"prompt": ""} | {name: text for name, text in prompt_texts(prompt).items() if text}
