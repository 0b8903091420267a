"""Text that others wrote, cut into plain runs and characters that a reader would overlook."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from sentinel_core.text.characters import is_invisible, is_mostly_ascii

_STRAY_SPACES = re.compile(r"\A +| +\Z|(?<= ) +")


@dataclass(frozen=True)
class Piece:
    """With a `code`, it is one character, and `text` is empty if that has no shape."""

    text: str
    code: str = ""
    name: str = ""


def pieces(text: str) -> Iterator[Piece]:
    """Marks invisible characters, stray spaces and, in mostly ASCII text, look-alikes."""
    mostly_ascii = is_mostly_ascii(text)
    stray = {at for spaces in _STRAY_SPACES.finditer(text) for at in range(*spaces.span())}

    def is_marked(at: int) -> bool:
        return at in stray or is_invisible(text[at]) or (mostly_ascii and not text[at].isascii())

    for marked, positions in groupby(range(len(text)), is_marked):
        run = "".join(text[at] for at in positions)
        yield from map(_marked, run) if marked else [Piece(run)]


def _marked(character: str) -> Piece:
    shape = "" if character == " " or is_invisible(character) else character
    return Piece(shape, f"U+{ord(character):04X}", unicodedata.name(character, "").lower())
