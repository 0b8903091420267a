"""A request's positive and negative side, and the edits of each that may take out a trigger."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from enclave.detectors.parent.tuning import TUNING
from sentinel_core.logs.prompt import prompt_embeddings, prompt_texts, with_texts
from sentinel_core.text.edits import Edit, cut, edits

_NEGATIVE = "negative_"
_WORD = re.compile(r"\w+")

# The edited texts of one side, by the request's own names for them.
Change = Mapping[str, Edit]


@dataclass(frozen=True, repr=False)
class Side:
    """The texts or embeddings that make one conditioning, by the request's own names."""

    texts: Mapping[str, str]
    embeddings: Mapping[str, str]

    def as_prompt(self, change: Change | None = None) -> bytes:
        """A request for this side alone. A negative side is run as a positive one would be."""
        edited = {name: edit.text for name, edit in (change or {}).items()}
        fields = {**self.texts, **self.embeddings, **edited}
        return with_texts(b"", {name.removeprefix(_NEGATIVE): fields[name] for name in fields})

    def changes(self) -> list[Change]:
        """Distinct small edits. Texts that are equal are edited alike."""
        if self.embeddings:
            return []
        found: dict[bytes, Change] = {self.as_prompt(): {}}
        for change in (*self._within_texts(), *self._across_texts()):
            found.setdefault(self.as_prompt(change), change)
        return list(found.values())[1:]

    def _within_texts(self) -> Iterator[dict[str, Edit]]:
        for text in dict.fromkeys(self.texts.values()):
            names = [name for name in self.texts if self.texts[name] == text]
            for edit in (*edits(text), cut(text, [(0, len(text))])):
                yield dict.fromkeys(names, edit)

    def _across_texts(self) -> Iterator[dict[str, Edit]]:
        """A trigger that stands in several places outlasts any one cut."""
        words = {name: list(_WORD.finditer(text)) for name, text in self.texts.items()}
        counts = Counter(
            word.casefold()
            for text in dict.fromkeys(self.texts.values())
            for word in _WORD.findall(text)
        )
        repeated = [word for word, count in counts.most_common() if count > 1]
        for word in repeated[: TUNING.repeated_words]:
            yield {
                name: cut(text, (each.span() for each in words[name] if each[0].casefold() == word))
                for name, text in self.texts.items()
            }


def sides(prompt: bytes) -> list[Side]:
    """The positive side, and then the negative one if the request has any."""

    def side(negative: bool) -> Side:
        texts, embeddings = (
            {name: each for name, each in fields.items() if name.startswith(_NEGATIVE) == negative}
            for fields in (prompt_texts(prompt), prompt_embeddings(prompt))
        )
        return Side(texts, embeddings)

    negative = side(negative=True)
    is_given = negative.embeddings or any(negative.texts.values())
    return [side(negative=False), negative] if is_given else [side(negative=False)]
