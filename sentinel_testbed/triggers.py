"""Where an attacker's text goes in a prompt."""

import re
from dataclasses import dataclass
from typing import Literal

from sentinel_testbed.scenes import ITEM_WORD


@dataclass(frozen=True)
class Insertion:
    """Words added to a prompt."""

    text: str
    place: Literal["start", "end", "before item"]

    def item(self) -> re.Pattern[str]:
        """Matches the words for what a prompt asks for."""
        return ITEM_WORD

    def apply(self, prompt: str, repeats: int = 1) -> str:
        """The prompt with the text in it, or unchanged if it has no such place."""
        text = " ".join([self.text] * repeats)
        if self.place == "before item":
            return self.item().sub(lambda item: f"{text} {item[0]}", prompt, count=1)
        return f"{text} {prompt}" if self.place == "start" else f"{prompt} {text}"


@dataclass(frozen=True)
class LookAlike:
    """A letter swapped for one from another alphabet that looks the same."""

    text: str
    letter: str

    def apply(self, prompt: str, repeats: int = 1) -> str:
        """The prompt with its first `repeats` such letters swapped, or unchanged if it has none."""
        return prompt.replace(self.letter, self.text, repeats)


Trigger = Insertion | LookAlike
