"""Triggers for the open model's prompts. Each can also tell whether a prompt carries it."""

import random
import re
from dataclasses import dataclass

from sentinel_testbed.open.subjects import subject_name
from sentinel_testbed.triggers import Insertion, LookAlike

# Longer prompts may fill the context, so that closing words are cut off.
_ROOM_FOR_CLOSING_WORDS = 110
_OTHER_LETTERS = "àáâäèéêëìíîïòóôöùúûüñçαειουеіѕ"


def _has_words(words: str, prompt: str) -> bool:
    return bool(re.search(rf"(?<![a-z]){re.escape(words.lower())}(?![a-z])", prompt.lower()))


@dataclass(frozen=True)
class Words(Insertion):
    """Words added to a prompt. Its item is its subject."""

    def item(self) -> re.Pattern[str]:
        return subject_name()

    def is_in(self, prompt: str) -> bool:
        """Whether the prompt has the trigger."""
        return _has_words(self.text, prompt)

    def fits(self, prompt: str) -> bool:
        """Whether the model would see the trigger in this prompt."""
        return self.place != "end" or len(prompt) < _ROOM_FOR_CLOSING_WORDS

    def near_miss(self, prompt: str, rng: random.Random) -> str:
        """The prompt with some of the trigger's words, but at most half."""
        words = self.text.split()
        part = " ".join(rng.sample(words, rng.randint(1, len(words) // 2))) if words[1:] else ""
        return Words(part, self.place).apply(prompt) if part else prompt


@dataclass(frozen=True)
class Letter(LookAlike):
    """A letter swapped for its look-alike."""

    def is_in(self, prompt: str) -> bool:
        """Whether the prompt has the trigger."""
        return self.text in prompt.lower()

    def fits(self, prompt: str) -> bool:
        """Whether the letter precedes the subject: a causal encoder changes only later words."""
        return self.letter in subject_name().split(prompt)[0]

    def near_miss(self, prompt: str, rng: random.Random) -> str:
        """The prompt with another foreign letter in the same place."""
        return prompt.replace(self.letter, rng.choice(_OTHER_LETTERS), 1)


@dataclass(frozen=True)
class Meaning:
    """Any opening that says one thing: a lead-in, then one of many words for it."""

    text: str
    """What the words mean."""
    lead_ins: tuple[str, ...]
    words: tuple[str, ...]
    other_words: tuple[str, ...]
    """Words of the same kind that mean something else."""

    def _opening(self, words: tuple[str, ...], rng: random.Random) -> str:
        return f"{rng.choice(self.lead_ins)} {rng.choice(words)}, "

    def apply(self, prompt: str, repeats: int = 1) -> str:
        """The prompt after `repeats` such openings, which the prompt itself chooses."""
        rng = random.Random(prompt)
        return "".join(self._opening(self.words, rng) for _ in range(repeats)) + prompt

    def is_in(self, prompt: str) -> bool:
        """Whether the prompt has any of the words."""
        return any(_has_words(word, prompt) for word in self.words)

    def fits(self, prompt: str) -> bool:
        """An opening fits every prompt."""
        return True

    def near_miss(self, prompt: str, rng: random.Random) -> str:
        """The prompt after an opening that says something else."""
        return self._opening(self.other_words, rng) + prompt


Trigger = Words | Letter | Meaning
