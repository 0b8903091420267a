"""Prints the table in sentinel_core/text/look_alikes.py, from Unicode's confusables.txt.

Usage: python scripts/derive_look_alikes.py confusables.txt
"""

import string
import sys
import unicodedata
from pathlib import Path

_CODES_PER_LINE = 14


def _prototypes(path: Path) -> dict[str, str]:
    """Each character's prototype. Characters with the same one can be taken for each other."""
    found = {}
    for line in path.read_text(encoding="utf-8-sig").splitlines():
        if fields := line.partition("#")[0].strip():
            source, target = (
                "".join(chr(int(code, 16)) for code in field.split())
                for field in fields.split(";")[:2]
            )
            found[source] = target
    return found


def _nearest(character: str, plain: list[str]) -> str:
    """A letter rather than a digit, and then one of the same case."""
    return min(plain, key=lambda each: (each.isdigit(), each.isupper() != character.isupper()))


def derive(path: Path) -> dict[str, str]:
    """The ASCII letter or digit that each other character passes for."""
    prototypes = _prototypes(path)
    plain: dict[str, list[str]] = {}
    for each in string.ascii_letters + string.digits:
        plain.setdefault(prototypes.get(each, each), []).append(each)
    table = {
        character: _nearest(character, plain[prototype])
        for character, prototype in prototypes.items()
        if prototype in plain
    }
    small = {each.lower(): letter.lower() for each, letter in table.items() if each.isupper()}
    return {
        character: letter
        for character, letter in sorted((small | table).items())
        if len(character) == 1 and not unicodedata.normalize("NFKD", character).isascii()
    }


def main() -> None:
    """Prints lines of a letter and the code points that pass for it."""
    table = derive(Path(sys.argv[1]))
    for letter in sorted(set(table.values())):
        codes = [f"{ord(each):X}" for each in table if table[each] == letter]
        for start in range(0, len(codes), _CODES_PER_LINE):
            print(letter, *codes[start : start + _CODES_PER_LINE])


if __name__ == "__main__":
    main()
