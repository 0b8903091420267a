"""Small edits of a prompt, of which one should take out a trigger."""

import math
import unicodedata
from collections import Counter

# These make at most 62 edits, whatever the length of the prompt.
_MAX_PIECES = 21
_MAX_REPEATED = 4
_SPANS = (1, 2, 4, 8)
# Cyrillic and Greek letters that pass for Latin ones.
_LOOK_ALIKES = str.maketrans(
    "\u0430\u0441\u0435\u0456\u0458\u043e\u0440\u0455\u0445\u0443\u03b1\u03b9\u03bd\u03bf\u03c1"
    "\u0410\u0412\u0421\u0415\u041d\u041a\u041c\u041e\u0420\u0422\u0425",
    "aceijopsxyaivopABCEHKMOPTX",
)


def edits(prompt: str) -> list[str]:
    """Distinct variants of the prompt, each with one small part taken out."""
    pieces, joint = _pieces(prompt)
    candidates = [_in_plain_letters(prompt), *_without_repeats(prompt)]
    for span in _SPANS:
        if 2 * span <= len(pieces):
            last = len(pieces) - span
            starts = sorted({*range(0, last, max(1, span // 2)), last})
            candidates += [joint.join(pieces[:at] + pieces[at + span :]) for at in starts]
    return [each for each in dict.fromkeys(candidates) if each.strip() and each != prompt]


def _pieces(prompt: str) -> tuple[list[str], str]:
    """Words, or characters where there are no spaces; runs of them in a long prompt."""
    words = prompt.split()
    units, joint = (words, " ") if len(words) > 1 else (list(prompt), "")
    size = max(1, math.ceil(len(units) / _MAX_PIECES))
    return [joint.join(units[at : at + size]) for at in range(0, len(units), size)], joint


def _without_repeats(prompt: str) -> list[str]:
    """A trigger that is typed twice outlasts any one cut."""
    words = prompt.split()
    repeated = [word for word, count in Counter(words).most_common() if count > 1]
    cuts = [set(repeated), *({word} for word in repeated[:_MAX_REPEATED])] if repeated else []
    return [" ".join(word for word in words if word not in cut) for cut in cuts]


def _in_plain_letters(prompt: str) -> str:
    """Without invisible marks, accents and look-alikes. Mostly foreign text keeps its letters."""
    visible = "".join(each for each in prompt if unicodedata.category(each) != "Cf")
    if 2 * sum(map(str.isascii, visible)) < len(visible):
        return visible
    latin = unicodedata.normalize("NFKD", visible).translate(_LOOK_ALIKES)
    return latin.encode("ascii", "ignore").decode()
