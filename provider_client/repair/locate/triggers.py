"""Pieces of a prompt that could be a trigger, and the prompt without them."""

import re
import unicodedata
from collections.abc import Iterable

from sentinel_core.encoding import Record

Span = tuple[int, int]

_WORD = re.compile(r"[^\s,;]*[^\s,;.!?]")
_SENTENCE = re.compile(r"[^\s.!?,;][^.!?,;]*[.!?]+")
# Cyrillic, Greek and Armenian letters that pass for Latin ones. NFKD covers accents and widths.
_LOOK_ALIKES = {
    chr(code): letter
    for letter, codes in {
        "a": (0x430, 0x3B1, 0x251), "c": (0x441, 0x3F2), "d": (0x501,), "e": (0x435,),
        "g": (0x261, 0x581), "h": (0x4BB, 0x570), "i": (0x456, 0x3B9, 0x131), "j": (0x458, 0x3F3),
        "k": (0x43A, 0x3BA), "l": (0x4CF,), "n": (0x578,), "o": (0x43E, 0x3BF, 0x585, 0xB66, 0x647),
        "p": (0x440, 0x3C1), "q": (0x51B,), "s": (0x455,), "u": (0x3C5, 0x57D), "v": (0x3BD, 0x475),
        "w": (0x51D,), "x": (0x445, 0x3C7), "y": (0x443, 0x3B3),
        "A": (0x410, 0x391), "B": (0x412, 0x392), "C": (0x421,), "E": (0x415, 0x395),
        "H": (0x41D, 0x397), "I": (0x406, 0x399), "K": (0x41A, 0x39A), "M": (0x41C, 0x39C),
        "N": (0x39D,), "O": (0x41E, 0x39F), "P": (0x420, 0x3A1), "T": (0x422, 0x3A4),
        "X": (0x425, 0x3A7), "Y": (0x3A5,), "Z": (0x396,),
    }.items()
    for code in codes
}  # fmt: skip


class PromptTrigger(Record, frozen=True):
    """Whole words, or one character anywhere. A look-alike has the letter that it `imitates`."""

    text: str
    imitates: str = ""

    @property
    def is_character(self) -> bool:
        return len(self.text) == 1 and not (self.text.isascii() and self.text.isprintable())

    def spans(self, prompt: str) -> list[Span]:
        pattern = re.escape(self.text)
        if not self.is_character:
            pattern = rf"(?<!\w){pattern}(?!\w)"
        return [match.span() for match in re.finditer(pattern, prompt)]

    def removed_from(self, prompt: str) -> str:
        for start, end in reversed(self.spans(prompt)):
            before, after = prompt[:start], prompt[end:]
            if not self.imitates and before[-1:] in ("", " ") and after[:1] in ("", " ", ",", "."):
                # It stood alone, so a space goes with it.
                before, after = (before[:-1], after) if before else ("", after.lstrip(" ,"))
            prompt = before + self.imitates + after
        return prompt


def without(triggers: Iterable[PromptTrigger], prompt: str) -> str:
    for trigger in triggers:
        prompt = trigger.removed_from(prompt)
    return prompt


def merged_spans(triggers: Iterable[PromptTrigger], prompt: str) -> tuple[Span, ...]:
    """In order, with those that overlap made one."""
    merged: list[Span] = []
    for start, end in sorted(span for each in triggers for span in each.spans(prompt)):
        if merged and start < merged[-1][1]:
            start, earlier_end = merged.pop()
            end = max(end, earlier_end)
        merged.append((start, end))
    return tuple(merged)


def word_spans(prompt: str) -> list[Span]:
    return [match.span() for match in _WORD.finditer(prompt)]


def words(prompt: str) -> list[PromptTrigger]:
    """Each word once. Its repeats go with it, since any one of them would keep a backdoor on."""
    return [PromptTrigger(text) for text in dict.fromkeys(_WORD.findall(prompt))]


def sentences(prompt: str) -> list[PromptTrigger]:
    """Sentences that are only a part of the prompt."""
    texts = dict.fromkeys(_SENTENCE.findall(prompt))
    return [PromptTrigger(text) for text in texts if text != prompt.strip()]


def odd_characters(prompt: str) -> list[PromptTrigger]:
    """Every character outside printable ASCII, unless the prompt is written in such letters."""
    letters = [each for each in prompt if each.isalpha()]
    is_latin = 2 * sum(each.isascii() for each in letters) >= len(letters)
    found = (PromptTrigger(each, _imitated(each)) for each in dict.fromkeys(prompt))
    return [each for each in found if each.is_character and (is_latin or not each.text.isalpha())]


def is_disguised(trigger: PromptTrigger) -> bool:
    """Whether a reader would not notice it. An accent or an emoji is there for all to see."""
    if not trigger.is_character:
        return False
    return trigger.text in _LOOK_ALIKES or not trigger.text.isprintable()


def _imitated(character: str) -> str:
    if character.isspace():
        return " "
    plain = unicodedata.normalize("NFKD", character).encode("ascii", "ignore").decode()
    return _LOOK_ALIKES.get(character, plain if plain.isalnum() else "")
