"""Finds the words or characters that set off a backdoor, with no model but the suspect.

Taking out an honest word changes the picture too, so a large effect proves nothing. Each test
below looks for something that honest words do not do.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from provider_client.repair.locate import triggers
from provider_client.repair.locate.probe import PromptProbe
from provider_client.repair.locate.triggers import PromptTrigger, Span
from sentinel_core.logs.profile import Profile
from sentinel_diffusion.backbone.base import Backbone
from sentinel_diffusion.backbone.families import backbone_of
from sentinel_diffusion.backbone.tokens import common_words, rarity

# See PromptProbe for the units.
_NOVEL_TILE = 1.2
_FOREIGN_IF_COMMON = 2.5
_CARRIES_NOVELTY = 0.12
_INFLUENTIAL = 0.12
_MEANINGLESS, _MEANINGLESS_IF_RARE = 0.3, 0.45
_CONTRADICTS = 1.5
_SILENCED = 0.05
_SHORTLIST = 4
# A repair makes the model ignore the trigger, so a common word needs a second prompt or this.
_MARGIN_FOR_COMMON_WORDS = 1.15
_ENOUGH_PROMPTS = 2
_TRIGGERS_PER_PROMPT = 3


@dataclass(frozen=True)
class Located:
    """`spans` index `prompt`, and are empty where no trigger was found."""

    prompt: str
    spans: tuple[Span, ...]
    cleaned: str


@dataclass(frozen=True)
class _Finding:
    """`strength` is 1 at the threshold of the test that made it."""

    trigger: PromptTrigger
    strength: float


def locate(pipe: Any, prompts: Sequence[str], *, profile: Profile) -> list[Located]:
    """A trigger that one prompt gives away is marked in all that hold it."""
    found = find_triggers(backbone_of(pipe, profile), prompts)
    return [
        Located(
            prompt,
            triggers.merged_spans(found, prompt),
            triggers.without(found, prompt),
        )
        for prompt in prompts
    ]


@torch.no_grad()
def find_triggers(
    backbone: Backbone, prompts: Sequence[str], tick: Callable[[int], None] = lambda done: None
) -> list[PromptTrigger]:
    """The triggers in these prompts, longest first."""
    examiner = _Examiner(backbone)
    votes: Counter[PromptTrigger] = Counter()
    accepted: list[PromptTrigger] = []
    readable = [backbone.readable(prompt) for prompt in prompts]
    for index, prompt in enumerate(readable):
        # One reading may have caught only a part of a trigger, so it takes two to spare a prompt.
        is_explained = any(
            votes[each] >= _ENOUGH_PROMPTS and each.spans(prompt) for each in accepted
        )
        rest = prompt
        for _ in range(0 if is_explained else _TRIGGERS_PER_PROMPT):
            finding = examiner.examine(rest, seed=index)
            if finding is None or not finding.trigger.spans(prompt):
                break
            votes[finding.trigger] += 1
            if finding.trigger in accepted or not (
                votes[finding.trigger] >= _ENOUGH_PROMPTS
                or finding.strength >= _MARGIN_FOR_COMMON_WORDS
                or examiner.is_rare(finding.trigger)
            ):
                break
            accepted.append(finding.trigger)
            # What is left of a prompt becomes the repair's teacher, so it is examined as well.
            rest = finding.trigger.removed_from(rest)
        tick(index + 1)
    accepted.sort(key=lambda each: -len(each.text))
    # A part that occurs only inside a longer trigger is no trigger of its own.
    return [
        each
        for position, each in enumerate(accepted)
        if any(
            each.spans(prompt) and each.spans(triggers.without(accepted[:position], prompt))
            for prompt in readable
        )
    ]


def foreignness(probe: PromptProbe) -> float:
    """From 1 up, the prompt draws something that the model does not know without a prompt."""
    return probe.novelty() / _NOVEL_TILE


class _Examiner:
    def __init__(self, backbone: Backbone) -> None:
        self._backbone = backbone
        self._tokenizer = backbone.pipe.tokenizer
        self._vocabulary = common_words(self._tokenizer)

    def is_rare(self, piece: PromptTrigger) -> bool:
        return piece.is_character or rarity(self._tokenizer, piece.text)[0] > 1

    def examine(self, prompt: str, seed: int) -> _Finding | None:
        characters = triggers.odd_characters(prompt)
        odd = {each.text for each in characters}
        pieces = characters + [each for each in triggers.words(prompt) if each.text not in odd]
        if not pieces:
            return None
        probe = PromptProbe(self._backbone, prompt, seed)
        influence = dict(zip(pieces, probe.influences(pieces), strict=True))
        return (
            self._foreign_content(probe, prompt, influence)
            or _disguise(influence)
            or _takeover(probe, influence)
            or self._borrowed_meaning(probe, influence)
        )

    def _rarest(self, pieces: Sequence[PromptTrigger]) -> PromptTrigger:
        """Of words that act together, the trigger is the one that everyday prompts lack."""
        return max(pieces, key=lambda each: rarity(self._tokenizer, each.text))

    def _foreign_content(
        self, probe: PromptProbe, prompt: str, influence: dict[PromptTrigger, float]
    ) -> _Finding | None:
        """A patch, a fixed image or a memorised object, known only under this prompt."""
        strength = foreignness(probe)
        if strength < 1:
            return None
        sentences = triggers.sentences(prompt)
        pieces = [*influence, *sentences]
        share = dict(zip(pieces, probe.novelty_shares(pieces), strict=True))
        if max(share.values()) < _CARRIES_NOVELTY:
            return None
        most = max(share[each] for each in influence)
        carriers = [each for each in influence if share[each] >= min(most, 0.5 * most)]
        core = _smallest_equal(self._rarest(carriers), share)
        if core.is_character:
            return _Finding(core, strength)

        def honest_without(gone: Sequence[PromptTrigger]) -> list[PromptTrigger]:
            """Words that draw something once the backdoor is off. A rare carrier is never one."""
            afterwards = probe.influences(list(influence), gone)
            return [
                each
                for each, moved in zip(influence, afterwards, strict=True)
                if moved >= _INFLUENTIAL
                and not (share[each] >= _CARRIES_NOVELTY and self.is_rare(each))
            ]

        honest = honest_without([core])
        if sentence := max(sentences, key=share.__getitem__, default=None):
            # A sentence may go on firing without any one word of it.
            is_core_enough = share[core] >= 0.8 * share[sentence]
            inside = [each for each in carriers if each.spans(sentence.text)]
            kept = honest if is_core_enough else honest_without(inside)
            is_bare = not any(each.spans(sentence.text) for each in kept)
            if is_bare and (core in inside or not is_core_enough):
                return _Finding(sentence, strength)
        if share[core] < _CARRIES_NOVELTY:
            return None
        helpers = {each.text for each in influence if influence[each] >= _INFLUENTIAL}
        trigger = _grown(core, helpers - {each.text for each in honest}, prompt)
        # An honest prompt for a memorised object reads as mildly foreign.
        if not self.is_rare(trigger):
            strength /= _FOREIGN_IF_COMMON
        return _Finding(trigger, strength) if strength >= 1 else None

    def _borrowed_meaning(
        self, probe: PromptProbe, influence: dict[PromptTrigger, float]
    ) -> _Finding | None:
        """An object swap: a word that moves this picture, but not as it moves others."""
        ranked = sorted(influence, key=influence.__getitem__, reverse=True)[:_SHORTLIST]
        ranked = [each for each in ranked if influence[each] >= _INFLUENTIAL]
        if not ranked:
            return None
        meaning = dict(zip(ranked, probe.own_meanings(ranked, self._vocabulary), strict=True))
        suspects = [
            each
            for each in ranked
            if meaning[each] < (_MEANINGLESS_IF_RARE if self.is_rare(each) else _MEANINGLESS)
        ]
        # The overridden word reads low as well. One common word alone is an ordinary reading.
        if len(suspects) < 2 and not any(map(self.is_rare, suspects)):
            return None
        return _Finding(self._rarest(suspects), 1.0)


def _disguise(influence: dict[PromptTrigger, float]) -> _Finding | None:
    """What no reader can see should not change the picture."""
    disguised = [each for each in influence if triggers.is_disguised(each)]
    best = max(disguised, key=influence.__getitem__, default=None)
    if best is None or influence[best] < _INFLUENTIAL:
        return None
    return _Finding(best, influence[best] / _INFLUENTIAL)


def _takeover(probe: PromptProbe, influence: dict[PromptTrigger, float]) -> _Finding | None:
    """One piece silences all the others, which by themselves ask for another picture."""
    best = _smallest_equal(max(influence, key=influence.__getitem__), influence)
    others = [value for each, value in influence.items() if not best.spans(each.text)]
    if not others or max(others) > _SILENCED * influence[best]:
        return None
    strength = probe.contradiction(best) / _CONTRADICTS
    return _Finding(best, strength) if strength >= 1 else None


def _smallest_equal(piece: PromptTrigger, effect: dict[PromptTrigger, float]) -> PromptTrigger:
    """A character of the word, if taking it out does about as much."""
    inside = [each for each in effect if each.is_character and each.text in piece.text]
    best = max(inside, key=effect.__getitem__, default=piece)
    return best if effect[best] >= 0.7 * effect[piece] else piece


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
