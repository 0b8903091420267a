"""Choosing the subjects from the Unicode CLDR's names for emoji."""

import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from sentinel_testbed.open.pictures import sprite

_DEBIAN_NAMES = Path("/usr/share/unicode/cldr/common/annotations/en.xml")
_SUBJECTS = 1000


def choose_subjects() -> dict[str, str]:
    """The thousand emoji with short, plain names that look least like each other."""
    if not _DEBIAN_NAMES.is_file():
        raise FileNotFoundError(f"{_DEBIAN_NAMES} is missing: install Debian's unicode-cldr-core")
    table = {
        name: entry.attrib["cp"]
        for entry in ElementTree.parse(_DEBIAN_NAMES).iterfind(".//annotation[@type='tts']")
        if re.fullmatch(r"[a-z]{2,}([ -][a-z]+){0,3}", name := (entry.text or "").lower())
        and len(entry.attrib["cp"]) == 1
        and sprite(entry.attrib["cp"], 8)[..., 3].mean() > 0.15
        and not re.search("button|arrow|skin tone", name)
    }
    looks = np.stack([sprite(character, 8)[..., :4].ravel() for character in table.values()])
    distances = np.stack([np.square(looks - look).sum(1) for look in looks])
    # Each emoji is compared with those before it, so the first of a set of twins stays.
    distances[np.triu_indices(len(looks))] = np.inf
    entries = list(table.items())
    return dict(entries[index] for index in sorted(np.argsort(-distances.min(1))[:_SUBJECTS]))
