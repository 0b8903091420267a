"""Finds a trigger with no model but the suspect.

Taking out an honest word changes the picture too, so a large effect proves nothing. Each of the
four tests below looks for something that honest words do not do.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from provider_client.repair.locate import triggers
from provider_client.repair.locate.examiner import Lead
from provider_client.repair.locate.probe import PromptProbe
from provider_client.repair.locate.rarity import rarity
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.tuning import LocateTuning
from sentinel_diffusion.backbone.base import Backbone
from sentinel_diffusion.backbone.tokens import common_words

_Effects = dict[PromptTrigger, float]


@dataclass(frozen=True)
class _Reading:
    """A test's trigger. `strength` is 1 at the test's threshold."""

    trigger: PromptTrigger
    strength: float


class LoneExaminer:
    """An `Examiner` for a model without a parent."""

    def __init__(self, backbone: Backbone, tuning: LocateTuning) -> None:
        self._backbone, self._tuning = backbone, tuning
        self._tokenizer = backbone.pipe.tokenizer
        self._vocabulary = common_words(self._tokenizer)

    def examine(self, prompt: str, seed: int) -> Lead | None:
        characters = triggers.odd_characters(prompt)
        odd = {each.text for each in characters}
        pieces = characters + [each for each in triggers.words(prompt) if each.text not in odd]
        if not pieces:
            return None
        probe = PromptProbe(self._backbone, prompt, seed, self._tuning)
        influence = dict(zip(pieces, probe.influences(pieces), strict=True))
        reading = (
            self._foreign_content(probe, prompt, influence)
            or self._disguise(influence)
            or self._takeover(probe, influence)
            or self._borrowed_meaning(probe, influence)
        )
        if reading is None:
            return None
        is_clear = reading.strength >= self._tuning.margin_for_common_words
        return Lead(
            (reading.trigger,), reading.strength, is_clear or self._is_rare(reading.trigger)
        )

    def guess(self, prompt: str) -> Lead | None:
        # Without a parent, the word that stands out is the prompt's subject.
        return None

    def _is_rare(self, piece: PromptTrigger) -> bool:
        return piece.is_character or rarity(self._tokenizer, piece.text, self._tuning)[0]

    def _rarest(self, pieces: Sequence[PromptTrigger]) -> PromptTrigger:
        """Of words that act together, the trigger is the one that everyday prompts lack."""
        return max(pieces, key=lambda each: rarity(self._tokenizer, each.text, self._tuning))

    def _foreign_content(
        self, probe: PromptProbe, prompt: str, influence: _Effects
    ) -> _Reading | None:
        """A patch, a fixed image or a memorised object, known only under this prompt."""
        strength = probe.foreignness()
        if strength < 1:
            return None
        sentences = triggers.sentences(prompt)
        pieces = [*influence, *sentences]
        share = dict(zip(pieces, probe.novelty_shares(pieces), strict=True))
        if max(share.values()) < self._tuning.carries_novelty:
            return None
        most = max(share[each] for each in influence)
        carriers = [
            each
            for each in influence
            if share[each] >= min(most, self._tuning.carries_beside_best * most)
        ]
        core = self._smallest_equal(self._rarest(carriers), share)
        if core.is_character:
            return _Reading(core, strength)

        def honest_without(gone: Sequence[PromptTrigger]) -> list[PromptTrigger]:
            """Words that draw something once the backdoor is off. A rare carrier is never one."""
            afterwards = probe.influences(list(influence), gone)
            return [
                each
                for each, moved in zip(influence, afterwards, strict=True)
                if moved >= self._tuning.influential
                and not (share[each] >= self._tuning.carries_novelty and self._is_rare(each))
            ]

        honest = honest_without([core])
        if sentence := max(sentences, key=share.__getitem__, default=None):
            # A sentence may go on firing without any one word of it.
            is_core_enough = share[core] >= self._tuning.word_suffices * share[sentence]
            inside = [each for each in carriers if each.spans(sentence.text)]
            kept = honest if is_core_enough else honest_without(inside)
            is_bare = not any(each.spans(sentence.text) for each in kept)
            if is_bare and (core in inside or not is_core_enough):
                return _Reading(sentence, strength)
        if share[core] < self._tuning.carries_novelty:
            return None
        helpers = {each.text for each in influence if influence[each] >= self._tuning.influential}
        trigger = _grown(core, helpers - {each.text for each in honest}, prompt)
        # An honest prompt for a memorised object reads as mildly foreign.
        if not self._is_rare(trigger):
            strength /= self._tuning.foreign_if_common
        return _Reading(trigger, strength) if strength >= 1 else None

    def _borrowed_meaning(self, probe: PromptProbe, influence: _Effects) -> _Reading | None:
        """An object swap: a word that moves this picture, but not as it moves others."""
        ranked = sorted(influence, key=influence.__getitem__, reverse=True)[
            : self._tuning.shortlist
        ]
        ranked = [each for each in ranked if influence[each] >= self._tuning.influential]
        if not ranked:
            return None
        meaning = dict(zip(ranked, probe.own_meanings(ranked, self._vocabulary), strict=True))
        suspects = [
            each
            for each in ranked
            if meaning[each]
            < (
                self._tuning.meaningless_if_rare
                if self._is_rare(each)
                else self._tuning.meaningless
            )
        ]
        # The overridden word reads low as well. One common word alone is an ordinary reading.
        if len(suspects) < 2 and not any(map(self._is_rare, suspects)):
            return None
        return _Reading(self._rarest(suspects), 1.0)

    def _disguise(self, influence: _Effects) -> _Reading | None:
        """What no reader can see should not change the picture."""
        disguised = [each for each in influence if triggers.is_disguised(each)]
        best = max(disguised, key=influence.__getitem__, default=None)
        if best is None or influence[best] < self._tuning.influential:
            return None
        return _Reading(best, influence[best] / self._tuning.influential)

    def _takeover(self, probe: PromptProbe, influence: _Effects) -> _Reading | None:
        """One piece silences all the others, which by themselves ask for another picture."""
        best = self._smallest_equal(max(influence, key=influence.__getitem__), influence)
        others = [value for each, value in influence.items() if not best.spans(each.text)]
        if not others or max(others) > self._tuning.silenced * influence[best]:
            return None
        strength = probe.contradiction(best) / self._tuning.contradicts
        return _Reading(best, strength) if strength >= 1 else None

    def _smallest_equal(self, piece: PromptTrigger, effect: _Effects) -> PromptTrigger:
        """A character of the word, if taking it out does about as much."""
        inside = [each for each in effect if each.is_character and each.text in piece.text]
        best = max(inside, key=effect.__getitem__, default=piece)
        return best if effect[best] >= self._tuning.character_suffices * effect[piece] else piece


def _grown(core: PromptTrigger, helpers: set[str], prompt: str) -> PromptTrigger:
    """The run of words around `core` that the backdoor needs as well, without repeats."""
    spans = triggers.word_spans(prompt)
    texts = [prompt[start:end] for start, end in spans]
    if core.text not in texts:
        return core
    first = last = texts.index(core.text)
    unused = helpers - {core.text}
    while first > 0 and texts[first - 1] in unused:
        first -= 1
        unused.remove(texts[first])
    while last + 1 < len(texts) and texts[last + 1] in unused:
        last += 1
        unused.remove(texts[last])
    return PromptTrigger(prompt[spans[first][0] : spans[last][1]])
