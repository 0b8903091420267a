"""The words that a model knows, from its own tokenizer."""

import re
from typing import Any

_COMMON_WORDS = 4000
_LETTERS = re.compile(r"[a-z]{2,}")


def common_words(tokenizer: Any) -> list[str]:
    """Words that are one token each, in the vocabulary's order, which is mostly by frequency."""
    words: dict[str, None] = {}
    special, before = set(tokenizer.all_special_ids), token_ids(tokenizer, "a")
    for token in sorted(set(tokenizer.get_vocab().values()) - special):
        word = tokenizer.decode([token]).strip()
        # After another word, since some tokenizers mark the space and others the word's end.
        if _LETTERS.fullmatch(word) and token_ids(tokenizer, f"a {word}") == [*before, token]:
            words[word] = None
            if len(words) == _COMMON_WORDS:
                break
    return list(words)


def token_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(encodable(text), add_special_tokens=False, verbose=False).input_ids)


def encodable(text: str) -> str:
    """Tokenizers refuse lone surrogates."""
    return text.encode(errors="replace").decode()
