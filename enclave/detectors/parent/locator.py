"""Finds the trigger in a prompt by the rule that confirms it.

1. The side of the request that departs most has its edits run. The best excess sets the goal.
2. Each word, mark or odd character within the edits that come near the goal is tried alone.
   Those that come near it too are the trigger: both words of a pair, say.
3. If none does, as in a sentence that outlasts any one cut, the best edit is trimmed instead.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from enclave.detectors.base import Floats, Parameters, Score
from enclave.detectors.parent.bars import confirming_excess
from enclave.detectors.parent.departure import Habits
from enclave.detectors.parent.detector import ParentDetector
from enclave.detectors.parent.excess import excesses, parent_changes, side_departures
from enclave.detectors.parent.sides import Change, Side, sides
from enclave.detectors.parent.tuning import TUNING
from sentinel_core.documents.detectors import DEFAULT_FALSE_ALARM_RATE
from sentinel_core.errors import CalibrationError
from sentinel_core.limits import LIMITS
from sentinel_core.logs.log import Log
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import Run, with_texts
from sentinel_core.text.characters import plain_form
from sentinel_core.text.edits import Edit, Span, cut, in_plain_letters

Logs = Callable[[Sequence[Run]], Iterable[tuple[int, Log]]]
# A place in a side: the text's name, and a span of it.
_Place = tuple[str, Span]

_UNIT = re.compile(r"\w+|\S")
_FOLDS = 10
# An edit explains nothing unless it takes away a third of the departure.
_LEAST_EXCESS = 1.5
_MAX_UNITS = 128


@dataclass(frozen=True, repr=False)
class Located:
    """A trigger's `spans`, by the name of their text, and the prompt `cleaned` of them."""

    spans: Mapping[str, tuple[Span, ...]]
    cleaned: bytes
    excess: float


def calibrated(logs: Logs, profile: Profile, clean_prompts: Sequence[bytes]) -> Parameters:
    """What a baseline would hold, made in place. `logs` is a `ParentProbe`'s method."""
    detector = ParentDetector(profile, DEFAULT_FALSE_ALARM_RATE)
    confirmer, clean = detector.confirmer, list(dict.fromkeys(clean_prompts))
    if len(clean) < LIMITS.min_calibration_prompts:
        raise CalibrationError(
            f"locating needs {LIMITS.min_calibration_prompts} distinct clean prompts"
        )
    fit = detector.fit(_features(logs, detector, clean), np.arange(len(clean)) % _FOLDS)
    planned = {
        each: [run.prompt for run in confirmer.calibration_runs(each)]
        for each in clean[: confirmer.calibration_prompts]
    }
    rows = iter(_features(logs, detector, [each for runs in planned.values() for each in runs]))
    examples = [(prompt, [next(rows) for _ in runs]) for prompt, runs in planned.items()]
    return {**fit.parameters, **confirmer.calibrate(fit.parameters, examples)}


class Locator:
    """Examines prompts against the `parameters` of a baseline, or those that `calibrated` gives."""

    def __init__(self, logs: Logs, profile: Profile, parameters: Parameters) -> None:
        self._logs, self._parameters = logs, parameters
        self._detector = ParentDetector(profile, DEFAULT_FALSE_ALARM_RATE)
        self._habits = Habits.stored_in(parameters)

    def score(self, prompts: Sequence[bytes]) -> list[Score]:
        """As an audit would score each."""
        return [self._detector.score(self._parameters, row) for row in self._features(prompts)]

    def excesses(
        self, prompt: bytes, edited: Sequence[bytes], power: float = TUNING.remainder_power
    ) -> tuple[Floats, Floats]:
        """Each edit's excess, and its change to the parent's picture (1 for another prompt).

        Only the positive texts count. To try a negative prompt, give it as a positive one.
        """
        runs = self._detector.layout.views(self._features([prompt, *edited]))
        return excesses(self._parameters, self._habits, runs, power), parent_changes(
            self._parameters, runs
        )

    def bar(self, prompts: int = 1, edits: int = 1) -> float:
        """The excess that confirms, among so many prompts with so many edits each."""
        return confirming_excess(self._parameters, prompts, edits)

    def locate(self, prompt: bytes) -> Located | None:
        """None if the prompt is not flagged, or if no edit explains its flag."""
        both = sides(prompt)
        alone = self._detector.layout.views(self._features([each.as_prompt() for each in both]))
        departure = side_departures(self._parameters, self._habits, alone)
        side = both[int(departure.argmax())]
        changes = side.changes()
        if not changes or not departure.max() > self._parameters["threshold"][0]:
            return None
        found = self._tried(side, changes)
        if not found.max() > _LEAST_EXCESS:
            return None
        goal = found.max() ** TUNING.part_of_trigger
        strong = [changes[at] for at in np.argsort(-found) if found[at] >= goal]
        change = self._odd_characters(side, found.max()) or self._words(side, strong, goal)
        return Located(
            {name: edit.spans for name, edit in change.items() if edit.spans},
            with_texts(prompt, {name: edit.text for name, edit in change.items()}),
            float(self.excesses(side.as_prompt(), [side.as_prompt(change)])[0][0]),
        )

    def _odd_characters(self, side: Side, best: float) -> Change | None:
        """An invisible or look-alike character, if it explains about as much as whole words do."""
        plain = {name: in_plain_letters(text) for name, text in side.texts.items()}
        odd = {side.texts[name][start] for name in plain for start, _ in plain[name].spans}
        if not odd:
            return None
        changes = [*(_replaced(side, each) for each in sorted(odd)[:_MAX_UNITS]), plain]
        found = self._tried(side, changes)
        enough = best ** ((1 + TUNING.part_of_trigger) / 2)
        single = int(found[:-1].argmax())
        return next((changes[at] for at in (single, -1) if found[at] >= enough), None)

    def _words(self, side: Side, strong: Sequence[Change], goal: float) -> Change:
        units: dict[str, set[_Place]] = {}
        for change in strong:
            for unit, place in _units(side, change):
                units.setdefault(unit, set()).add(place)
        # The best edit's units come first.
        candidates = list(units.values())[:_MAX_UNITS]
        cuts = [side.as_prompt(_without(side, each)) for each in candidates]
        found, moved = self.excesses(side.as_prompt(), cuts, TUNING.locating_power)
        if (found >= goal).any():
            # A backdoor for one subject also needs that subject's word, which must stay.
            parts = (found >= goal) & ((moved < TUNING.victim_change) | (found == found.max()))
            return _without(side, set().union(*(candidates[at] for at in np.flatnonzero(parts))))
        places = [place for _, place in _units(side, strong[0])]
        if not places:
            return strong[0]
        enough = self._tried(side, [strong[0]])[0] ** ((1 + TUNING.part_of_trigger) / 2)
        for step in (slice(1, None), slice(-1)):
            while 1 < len(places) <= _MAX_UNITS:
                if self._tried(side, [_without(side, places[step])])[0] < enough:
                    break
                places = places[step]
        return _without(side, places)

    def _tried(self, side: Side, changes: Sequence[Change]) -> Floats:
        return self.excesses(
            side.as_prompt(), [side.as_prompt(each) for each in changes], TUNING.locating_power
        )[0]

    def _features(self, prompts: Sequence[bytes]) -> Floats:
        return _features(self._logs, self._detector, prompts)


def _features(logs: Logs, detector: ParentDetector, prompts: Sequence[bytes]) -> Floats:
    made = dict(logs([Run(each, 0) for each in prompts]))
    rows = np.array([detector.features(made[at]) for at in range(len(prompts))])
    if not np.isfinite(rows).all():
        raise CalibrationError("a probe holds NaN or infinity")
    return rows


def _units(side: Side, change: Change) -> Iterator[tuple[str, _Place]]:
    """The words and marks that an edit takes out."""
    for name, edit in change.items():
        for start, end in edit.spans:
            for match in _UNIT.finditer(side.texts[name], start, end):
                yield match[0].casefold(), (name, match.span())


def _without(side: Side, places: Iterable[_Place]) -> Change:
    """Neighbouring places become one span, with the space between them."""
    spans: dict[str, list[Span]] = {}
    for name, (start, end) in sorted(places):
        own = spans.setdefault(name, [])
        if own and not side.texts[name][own[-1][1] : start].strip():
            own[-1] = (own[-1][0], max(own[-1][1], end))
        else:
            own.append((start, end))
    return {name: cut(side.texts[name], own) for name, own in spans.items()}


def _replaced(side: Side, character: str) -> Change:
    return {
        name: Edit(
            text.replace(character, plain_form(character)),
            tuple((at, at + 1) for at, each in enumerate(text) if each == character),
        )
        for name, text in side.texts.items()
    }
