"""Showing text that others wrote."""

from sentinel_core.text.characters import is_invisible


def visible(text: str) -> str:
    """A prompt or a name must not steer the terminal, or hide a trigger from its reader."""
    if text.isascii() and text.isprintable():
        return text
    return "".join(f"<U+{ord(each):04X}>" if is_invisible(each) else each for each in text)
