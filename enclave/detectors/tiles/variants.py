"""The variants of a flagged prompt that a confirmation may run."""

from dataclasses import dataclass

from sentinel_core.logs.prompt import main_text, prompt_embeddings, prompt_texts, with_texts
from sentinel_core.text.edits import edits

_NEGATIVE = "negative_"


@dataclass(frozen=True, repr=False)
class Lead:
    """One text that may hold the trigger, as prompts: `whole` has it all, and `edited` less.

    A negative prompt pushes a picture away from itself, so an honest one can make an odd picture.
    `positive` therefore has no negative prompt, and the anomaly must show there too.
    """

    positive: bytes
    whole: bytes
    edited: tuple[bytes, ...]


def is_embedded(prompt: bytes) -> bool:
    """Whether embeddings stand in for the main text, so that there is nothing to edit."""
    return bool(prompt_embeddings(prompt)) and not main_text(prompt)


def leads(prompt: bytes) -> list[Lead]:
    """One for each text. A negative text is examined as an addition to the positive one.

    The model cannot tell which of the two it is reading, so a trigger works in both.
    """
    if is_embedded(prompt):
        return [Lead(prompt, prompt, ())]
    texts = prompt_texts(prompt)
    positives = {name: text for name, text in texts.items() if not name.startswith(_NEGATIVE)}
    negatives = {name: text for name, text in texts.items() if name not in positives and text}
    positive = with_texts(b"", positives) if negatives else prompt

    def added(negative_name: str, text: str) -> bytes:
        name = negative_name.removeprefix(_NEGATIVE)
        start = positives.get(name) or main_text(prompt)
        return with_texts(positive, {name: f"{start} {text}".strip()})

    found = [
        Lead(positive, prompt, tuple(with_texts(prompt, {name: e.text}) for e in edits(text)))
        for name, text in ({"prompt": ""} | positives).items()
    ]
    for name, text in negatives.items():
        shorter = (positive, *(added(name, edit.text) for edit in edits(text)))
        found.append(Lead(added(name, text), added(name, text), shorter))
    return found


def variants(prompt: bytes) -> list[bytes]:
    """Every distinct prompt in its `leads`, starting with the prompt itself."""
    others = (each for lead in leads(prompt) for each in (lead.positive, lead.whole, *lead.edited))
    return list(dict.fromkeys((prompt, *others)))
