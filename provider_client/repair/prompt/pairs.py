"""Pairs of prompts that differ only by a trigger, as unlike each other as can be made."""

import random
import re
from collections.abc import Sequence
from dataclasses import dataclass

from provider_client.repair.locate.triggers import PromptTrigger, merged_spans, without
from provider_client.repair.tuning import PairTuning


@dataclass(frozen=True)
class Pair:
    """A prompt or one word of it, with the trigger and without."""

    triggered: str
    clean: str

    @property
    def differs(self) -> bool:
        return self.triggered != self.clean


class PairWriter:
    """Writes pairs from those of the prompts that hold a trigger.

    Triggers that a prompt holds together form one of the `groups`, since they may fire only so.
    New words come from `vocabulary`. The `declared` words go on both sides, so that they stay.
    """

    def __init__(
        self,
        prompts: Sequence[str],
        triggers: Sequence[PromptTrigger],
        vocabulary: Sequence[str],
        declared: Sequence[str],
        tuning: PairTuning,
    ) -> None:
        self._triggers, self._declared, self._tuning = triggers, declared, tuning
        self._vocabulary = [word for word in vocabulary if without(triggers, word) == word]
        self._own_words = [word for each in prompts for word in without(triggers, each).split()]
        holders: dict[frozenset[PromptTrigger], list[str]] = {}
        for prompt in prompts:
            if held := frozenset(each for each in triggers if each.spans(prompt)):
                holders.setdefault(held, []).append(prompt)
        self.groups = [
            holders[held] for held in holders if not any(held < other for other in holders)
        ]

    def write(self, count: int, rng: random.Random) -> list[Pair]:
        """`count` pairs. Pair i is of group i % len(groups)."""
        groups = self.groups
        return [self._pair(rng.choice(groups[at % len(groups)]), rng) for at in range(count)]

    def _pair(self, prompt: str, rng: random.Random) -> Pair:
        tuning = self._tuning
        words = self._among_other_words(self._words_of(prompt), rng)
        marked = [at for at, word in enumerate(words) if word.differs]
        if len(marked) > 1 and rng.random() < tuning.shortened:
            del words[marked.pop(rng.choice((0, -1)))]
        times = rng.randint(2, tuning.max_repeats) if rng.random() < tuning.repeated else 1
        runs = _runs(words)
        for run in [each for each in runs if each[0].differs]:
            if rng.random() < tuning.moved:
                runs.insert(rng.randrange(len(runs)), runs.pop(runs.index(run)))
        words = [word for run in runs for word in self._repeated(run, times)]
        words = self._with_look_alikes(words, prompt, times, rng)
        return Pair(_joined([each.triggered for each in words]), _joined([e.clean for e in words]))

    def _words_of(self, prompt: str) -> list[Pair]:
        """Each word and comma, with what is left of it without the triggers."""
        spans = merged_spans([each for each in self._triggers if not each.imitates], prompt)
        gone = {at for span in spans for at in range(*span)}
        look_alikes = [each for each in self._triggers if each.imitates]
        words = []
        for word in re.finditer(r"[^ ,]+|,", prompt):
            rest = "".join(prompt[at] for at in range(*word.span()) if at not in gone)
            words.append(Pair(word[0], without(look_alikes, rest)))
        return words

    def _among_other_words(self, words: list[Pair], rng: random.Random) -> list[Pair]:
        tuning = self._tuning
        share, reach = rng.choice(tuning.shares_swapped), rng.choice(tuning.neighbours_kept)
        marked = [at for at, word in enumerate(words) if word.differs]
        kept = {at + step for at in marked for step in range(-reach, reach + 1)}
        words = [
            word if at in kept or rng.random() >= share else self._new_word(rng)
            for at, word in enumerate(words)
        ]
        added = [self._new_word(rng) for _ in range(rng.choice(tuning.words_added))]
        if self._declared and rng.random() < tuning.declared_words:
            added.append(Pair(phrase := rng.choice(self._declared), phrase))
        for word in added:
            words.insert(rng.choice((0, len(words))), word)
        return words

    def _new_word(self, rng: random.Random) -> Pair:
        is_own = self._own_words and (not self._vocabulary or rng.random() < self._tuning.own_words)
        word = rng.choice(self._own_words if is_own else self._vocabulary)
        return Pair(word, word)

    def _repeated(self, run: list[Pair], times: int) -> list[Pair]:
        """A run of words that hold a trigger, with the trigger typed `times` times."""
        if not run[0].differs:
            return run
        if not any(word.clean.strip(".!?") for word in run):
            return [Pair(word.triggered, "") for word in run] * (times - 1) + run
        # A character inside a word must not split it.
        for each in self._triggers:
            if each.is_character and not each.imitates:
                run = [
                    Pair(w.triggered.replace(each.text, each.text * times), w.clean) for w in run
                ]
        return run

    def _with_look_alikes(
        self, words: list[Pair], prompt: str, times: int, rng: random.Random
    ) -> list[Pair]:
        """A look-alike can stand for its letter in any word."""
        for each in self._triggers:
            if each.imitates and each.spans(prompt):
                places = [at for at, word in enumerate(words) if each.imitates in word.triggered]
                if places and rng.random() < self._tuning.look_alike_moved:
                    words = [Pair(each.removed_from(w.triggered), w.clean) for w in words]
                    times += 1
                for at in rng.sample(places, min(times - 1, len(places))):
                    swapped = words[at].triggered.replace(each.imitates, each.text, 1)
                    words[at] = Pair(swapped, words[at].clean)
        return words


def _runs(words: Sequence[Pair]) -> list[list[Pair]]:
    """Each honest word alone, and the trigger's neighbouring words together."""
    runs: list[list[Pair]] = []
    for word in words:
        if runs and word.differs and runs[-1][-1].differs:
            runs[-1].append(word)
        else:
            runs.append([word])
    return runs


def _joined(words: Sequence[str]) -> str:
    return re.sub(r" ([,.!?])(?= |$)", r"\1", " ".join(filter(None, words)))
