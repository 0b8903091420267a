"""Showing text that others wrote."""

import re

# Printable to Python, yet drawn as nothing: Unicode's default ignorables, and the blank Braille.
_BLANK = re.compile(
    "[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\ufe00-\ufe0f\uffa0"
    "\U000e0100-\U000e01ef]"
)


def is_invisible(character: str) -> bool:
    return not character.isprintable() or _BLANK.match(character) is not None


def visible(text: str) -> str:
    """A prompt or a name must not steer the terminal, or hide a trigger from its reader."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(f"<U+{ord(each):04X}>" if is_invisible(each) else each for each in text)
