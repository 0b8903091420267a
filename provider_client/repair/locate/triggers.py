"""Pieces of a prompt that could be a trigger, and the prompt without them."""

import re
from collections.abc import Iterable

from sentinel_core.encoding import Record
from sentinel_core.text.characters import is_invisible
from sentinel_core.text.edits import Span, cut, in_plain_letters
from sentinel_core.text.look_alikes import LOOK_ALIKES

_WORD = re.compile(r"[^\s,;]*[^\s,;.!?]")
_SENTENCE = re.compile(r"[^\s.!?,;][^.!?,;]*[.!?]+")


class PromptTrigger(Record, frozen=True):
    """Whole words, or one character anywhere. A look-alike has the letter that it `imitates`."""

    text: str
    imitates: str = ""

    @property
    def is_character(self) -> bool:
        return len(self.text) == 1 and not (self.text.isascii() and self.text.isprintable())

    def spans(self, prompt: str) -> list[Span]:
        """Where it stands in the prompt. A word does not count inside a longer one."""
        pattern = re.escape(self.text)
        if not self.is_character:
            # Only at an ASCII letter or digit: a mark, or a script without spaces, ends anywhere.
            pattern = (
                _boundary("(?<!{})", self.text[0]) + pattern + _boundary("(?!{})", self.text[-1])
            )
        return [match.span() for match in re.finditer(pattern, prompt)]

    def removed_from(self, prompt: str) -> str:
        """The prompt as its author would have written it without this."""
        if self.imitates:
            return prompt.replace(self.text, self.imitates)
        for start, end in reversed(self.spans(prompt)):
            prompt = cut(prompt, [_with_its_separator(prompt, start, end)]).text
        return prompt


def _boundary(guard: str, edge: str) -> str:
    return guard.format(r"\w") if edge.isascii() and edge.isalnum() else ""


def _with_its_separator(prompt: str, start: int, end: int) -> Span:
    before, after = prompt[:start].rstrip(" "), prompt[end:]
    if after[:1] not in (",", "."):
        return start, end
    return (len(before), end) if before and before[-1] != "," else (start, end + 1)


def trigger_at(prompt: str, span: Span) -> PromptTrigger:
    """The trigger that stands at this place of the prompt, once if it is typed several times."""
    text = re.sub(r"\A(.+?)(?:\s+\1)+\Z", r"\1", prompt[slice(*span)])
    return next((each for each in odd_characters(prompt) if each.text == text), PromptTrigger(text))


def without(triggers: Iterable[PromptTrigger], prompt: str) -> str:
    """The prompt with none of the triggers."""
    for trigger in triggers:
        prompt = trigger.removed_from(prompt)
    return prompt


def merged_spans(triggers: Iterable[PromptTrigger], prompt: str) -> tuple[Span, ...]:
    """The triggers' spans in order, with those that overlap made one."""
    merged: list[Span] = []
    for start, end in sorted(span for each in triggers for span in each.spans(prompt)):
        if merged and start < merged[-1][1]:
            start, earlier_end = merged.pop()
            end = max(end, earlier_end)
        merged.append((start, end))
    return tuple(merged)


def word_spans(prompt: str) -> list[Span]:
    """Where each word stands."""
    return [match.span() for match in _WORD.finditer(prompt)]


def words(prompt: str) -> list[PromptTrigger]:
    """Each word once. Its repeats go with it, since any one of them would keep a backdoor on."""
    return [PromptTrigger(text) for text in dict.fromkeys(_WORD.findall(prompt))]


def sentences(prompt: str) -> list[PromptTrigger]:
    """Sentences that are only a part of the prompt."""
    texts = dict.fromkeys(_SENTENCE.findall(prompt))
    return [PromptTrigger(text) for text in texts if text != prompt.strip()]


def odd_characters(prompt: str) -> list[PromptTrigger]:
    """Every character outside printable ASCII. Foreign text has only its invisible ones."""
    changed = {prompt[start]: start for start, _ in in_plain_letters(prompt).spans}
    # After a small letter, a look-alike from a script without capitals is a small letter too.
    return [
        PromptTrigger(each, _plain_after("a" if prompt[:at][-1:].islower() else "A", each))
        for each, at in changed.items()
    ]


def _plain_after(letter: str, character: str) -> str:
    return in_plain_letters(letter + character).text[1:]


def is_disguised(trigger: PromptTrigger) -> bool:
    """Whether a reader would not notice it. An accent or an emoji is there for all to see."""
    return trigger.is_character and (trigger.text in LOOK_ALIKES or is_invisible(trigger.text))
