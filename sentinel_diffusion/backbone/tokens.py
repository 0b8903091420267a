"""The words that a model knows, from its own tokenizer."""

import re
from typing import Any

# Byte-pair vocabularies list their most frequent words first.
_COMMON_WORDS = 4000
_WHOLE_WORD = re.compile(r"([a-z]{2,})</w>")


def common_words(tokenizer: Any) -> list[str]:
    vocabulary = tokenizer.get_vocab()
    matches = map(_WHOLE_WORD.fullmatch, sorted(vocabulary, key=vocabulary.__getitem__))
    return [match[1] for match in matches if match][:_COMMON_WORDS]


def rarity(tokenizer: Any, text: str) -> tuple[int, int]:
    """How many tokens the text takes, and how far down the vocabulary its rarest one is."""
    ids = token_ids(tokenizer, text)
    return len(ids), max(ids, default=0)


def token_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(encodable(text), add_special_tokens=False, verbose=False).input_ids)


def encodable(text: str) -> str:
    """Tokenizers refuse lone surrogates."""
    return text.encode(errors="replace").decode()
