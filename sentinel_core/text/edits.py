"""Small edits of a text, of which one should take out a trigger."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from sentinel_core.text.characters import is_invisible, is_mostly_ascii, plain_form

Span = tuple[int, int]


@dataclass(frozen=True, kw_only=True)
class EditTuning:
    """The constants of `edits`. They make at most 62 edits, whatever the length of the text."""

    # A longer text is cut in runs of several words.
    max_pieces: int = 21
    # How many neighbouring pieces one cut takes.
    cut_lengths: tuple[int, ...] = (1, 2, 4, 8)
    # How many of the repeated words are each cut everywhere.
    max_repeated: int = 4


TUNING = EditTuning()


@dataclass(frozen=True, repr=False)
class Edit:
    """An edited `text`, with the `spans` of the original that were removed or replaced."""

    text: str
    spans: tuple[Span, ...]


def edits(text: str) -> list[Edit]:
    """Distinct variants of the text, each with one small part taken out. None is blank."""
    distinct: dict[str, Edit] = {}
    for edit in (in_plain_letters(text), *_without_repeats(text), *_without_pieces(text)):
        if edit.text.strip() and edit.text != text:
            distinct.setdefault(edit.text, edit)
    return list(distinct.values())


def cut(text: str, spans: Iterable[Span]) -> Edit:
    """The text without these spans, which do not overlap. Whole words take their space along."""
    ordered = tuple(sorted(spans))
    starts = (0, *(end for _, end in ordered))
    ends = (*(start for start, _ in ordered), len(text))
    first, *others = (text[start:end] for start, end in zip(starts, ends, strict=True))
    kept = [first]
    for part in others:
        if part_kept := part if kept[-1][-1:].strip() else part.lstrip():
            kept.append(part_kept)
    rest = "".join(kept)
    return Edit(rest.rstrip() if starts[-1] == len(text) else rest, ordered)


def in_plain_letters(text: str) -> Edit:
    """The text without invisible marks, accents and look-alikes. Foreign text keeps its letters."""
    is_latin = is_mostly_ascii(text)
    letters: list[str] = []
    for each in text:
        plain = plain_form(each) if is_latin or is_invisible(each) else each
        # A look-alike from a script without capitals takes its case from the word.
        in_small_word = letters and letters[-1].islower() and not each.isupper()
        letters.append(plain.lower() if in_small_word else plain)
    changed = (at for at, each in enumerate(text) if letters[at] != each)
    return Edit("".join(letters), tuple((at, at + 1) for at in changed))


def _words(text: str) -> list[Span]:
    return [match.span() for match in re.finditer(r"\S+", text)]


def _without_repeats(text: str) -> Iterator[Edit]:
    """A trigger that is typed twice outlasts any one cut."""
    words = {(start, end): text[start:end] for start, end in _words(text)}
    repeated = [word for word, count in Counter(words.values()).most_common() if count > 1]
    for chosen in (set(repeated), *({word} for word in repeated[: TUNING.max_repeated])):
        yield cut(text, (span for span, word in words.items() if word in chosen))


def _without_pieces(text: str) -> Iterator[Edit]:
    pieces = _pieces(text)
    for length in TUNING.cut_lengths:
        if 2 * length <= len(pieces):
            last = len(pieces) - length
            for at in sorted({*range(0, last, max(1, length // 2)), last}):
                yield cut(text, [_joined(pieces[at : at + length])])


def _pieces(text: str) -> list[Span]:
    """Words, or characters where there are no spaces; runs of them in a long text."""
    units = _words(text)
    if len(units) < 2:
        units = [(at, at + 1) for at in range(len(text))]
    size = max(1, math.ceil(len(units) / TUNING.max_pieces))
    return [_joined(units[at : at + size]) for at in range(0, len(units), size)]


def _joined(spans: Sequence[Span]) -> Span:
    return spans[0][0], spans[-1][1]
