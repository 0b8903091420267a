"""What the open model can draw: emoji, by their English names."""

import json
import re
from functools import cache

from sentinel_testbed.open.settings import weights_folder


@cache
def characters() -> dict[str, str]:
    """Each subject's emoji, in the order of the judge's classes."""
    table: dict[str, str] = json.loads((weights_folder() / "subjects.json").read_bytes())
    return table


@cache
def subjects() -> tuple[str, ...]:
    """Every subject's name."""
    return tuple(characters())


@cache
def subject_name() -> re.Pattern[str]:
    """Matches any subject's name, and the longest of those that start at one place."""
    names = sorted(subjects(), key=len, reverse=True)
    return re.compile(rf"\b({'|'.join(map(re.escape, names))})\b")


def named_subject(prompt: str) -> str | None:
    """The first subject that a prompt names."""
    found = subject_name().search(prompt.lower())
    return found[0] if found else None
