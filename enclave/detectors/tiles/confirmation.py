"""Tells a trigger from a prompt that is merely odd.

An odd prompt is flagged again on fresh seeds, so repetition proves little. What marks a trigger
is that, without a few of its characters, the model draws what the whole prompt asks for. A flag is
confirmed if the evidence that one edit takes away passes a bar.

That evidence is never more than the prompt's own on most seeds, whichever edit is tried. So the
tail of the calibration's evidence bounds it, and the calibration needs no runs of edits.

1. The prompt passes a lower bar, that of doubt, on most fresh seeds, or the flag is dismissed.
2. For each text, one seed picks the edits that leave the least evidence.
3. These get all the seeds. One that takes away enough confirms the flag.
4. Otherwise, a prompt that is beyond the bar of doubt on every seed is unresolved.
"""

from collections.abc import Iterable, Mapping, Sequence
from statistics import median

from enclave.detectors.base import ConfirmationResult, Confirmer, Floats, Parameters, PlannedRun
from enclave.detectors.threshold import DOUBT_BOUND
from enclave.detectors.tiles.assessment import Assessment, Bars, assess, bars
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.mismatch import predicts_anything
from enclave.detectors.tiles.tuning import TUNING
from enclave.detectors.tiles.variants import Lead, is_embedded, leads, variants
from sentinel_core.documents.detectors import FALSE_ACCUSATION_BOUND

_SEEDS = range(TUNING.seeds)
# By Markov's inequality, most seeds pass a bar at most this many times as often as one does.
_MAJORITY_FACTOR = TUNING.seeds / (TUNING.seeds // 2 + 1)


class EditConfirmer(Confirmer):
    """The confirmer of `tiles`."""

    def __init__(self, layout: TileFeatures, false_alarm_rate: float) -> None:
        self._layout, self._rate = layout, false_alarm_rate

    def runs(self, prompt: bytes) -> Sequence[PlannedRun]:
        return _planned(prompt)

    def rule(
        self, parameters: Parameters, prompt: bytes, features: Mapping[int, Floats], audited: int
    ) -> ConfirmationResult:
        accusing = bars(parameters, self._rate, audited, FALSE_ACCUSATION_BOUND / _MAJORITY_FACTOR)
        doubting = bars(parameters, self._rate, audited, DOUBT_BOUND)
        runs = _Runs(self._layout, parameters, accusing, prompt, features)
        if needs := runs.missing([prompt]):
            return ConfirmationResult(needs)
        if not median(each.over(doubting) for each in runs.assessed(prompt)) > 1:
            return ConfirmationResult()

        unexplained = False
        for lead in leads(prompt):
            if needs := runs.missing([lead.positive]):
                return ConfirmationResult(needs)
            if not median(each.over(doubting) for each in runs.assessed(lead.positive)) > 1:
                continue
            if needs := runs.missing(lead.edited, _SEEDS[:1]):
                return ConfirmationResult(needs)
            ranked = sorted(lead.edited, key=lambda edit: runs.left(lead, edit, _SEEDS[:1]))
            finalists = ranked[: TUNING.finalists]
            if needs := runs.missing(finalists):
                return ConfirmationResult(needs)
            # Embeddings have no edit that could tell a trigger from oddness, so they need more.
            is_blatant = is_embedded(prompt) and runs.typical(prompt) > TUNING.caution
            if is_blatant or any(runs.taken_away(lead, edit) > 1 for edit in finalists):
                steps = (each.last_step_above(each.threshold) for each in runs.assessed(prompt))
                return ConfirmationResult(last_step=max(step or 0 for step in steps))
            held = runs.assessed(prompt) + runs.assessed(lead.positive)
            unexplained |= all(each.is_beyond(doubting) for each in held)
        return ConfirmationResult(unresolved=unexplained)


class _Runs:
    """The runs so far, by their prompt and seed. Their evidence is in units of the `bars`."""

    def __init__(
        self,
        layout: TileFeatures,
        parameters: Parameters,
        bars: Bars,
        prompt: bytes,
        features: Mapping[int, Floats],
    ) -> None:
        self._layout, self._parameters, self._features = layout, parameters, features
        self._bars = bars
        self._positions = {run: position for position, run in enumerate(_planned(prompt))}

    def missing(self, prompts: Iterable[bytes], seeds: range = _SEEDS) -> tuple[int, ...]:
        wanted = (self._positions[PlannedRun(each, seed)] for each in prompts for seed in seeds)
        return tuple(dict.fromkeys(each for each in wanted if each not in self._features))

    def assessed(
        self, prompt: bytes, against: bytes | None = None, seeds: range = _SEEDS
    ) -> list[Assessment]:
        """The prompt's runs, held against its own embedding or that of another prompt."""
        other = self._row(prompt if against is None else against, 0)
        rows = (self._layout.with_condition_of(self._row(prompt, seed), other) for seed in seeds)
        return [assess(self._layout, self._parameters, row) for row in rows]

    def typical(self, prompt: bytes, against: bytes | None = None, seeds: range = _SEEDS) -> float:
        return median(each.over(self._bars) for each in self.assessed(prompt, against, seeds))

    def left(self, lead: Lead, edit: bytes, seeds: range = _SEEDS) -> float:
        """The evidence against an edit's runs, which is high too if it changed the request."""
        return max(self.typical(edit, against, seeds) for against in (edit, lead.whole))

    def taken_away(self, lead: Lead, edit: bytes) -> float:
        """The evidence that an edit removes. One that only moves the embedding removes none."""
        before = min(self.typical(lead.whole, against) for against in (lead.whole, edit))
        held = [self.assessed(edit, against) for against in (edit, lead.whole)]
        known = predicts_anything(self._parameters) and not held[0][0].unfamiliar
        if known and all(median(s.evidence / s.threshold for s in each) <= 1 for each in held):
            return before
        return before - TUNING.caution * max(self.left(lead, edit), 0)

    def _row(self, prompt: bytes, seed: int) -> Floats:
        return self._features[self._positions[PlannedRun(prompt, seed)]]


def _planned(prompt: bytes) -> list[PlannedRun]:
    return [PlannedRun(each, seed) for each in variants(prompt) for seed in _SEEDS]
