"""Which characters a reader would overlook, or take for others."""

import re
import unicodedata

from sentinel_core.text.look_alikes import LOOK_ALIKES

# Printable to Python, yet drawn as nothing: Unicode's default ignorables, and the blank Braille.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)


def is_invisible(character: str) -> bool:
    """Whether it has no shape of its own. Every kind of space but the plain one counts."""
    return not character.isprintable() or _BLANK.match(character) is not None


def is_mostly_ascii(text: str) -> bool:
    """Whether at least half of its visible letters are ASCII, so that the others stand out."""
    letters = [each for each in text if each.isalpha() and not is_invisible(each)]
    return 2 * sum(map(str.isascii, letters)) >= len(letters)


def plain_form(character: str) -> str:
    """The ASCII that a character passes for, without accents. Empty if there is none."""
    if is_invisible(character):
        return " " if character.isspace() else ""
    parts = character if character in LOOK_ALIKES else unicodedata.normalize("NFKD", character)
    return "".join(LOOK_ALIKES.get(each, each) for each in parts).encode("ascii", "ignore").decode()
