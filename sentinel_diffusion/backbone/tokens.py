"""The words that a model knows, from its own tokenizer."""

import re
from typing import Any

_COMMON_WORDS = 4000
_LETTERS = re.compile(r"[a-z]{2,}")


def common_words(tokenizer: Any) -> list[str]:
    """Words that are one token each, in the vocabulary's order, which is mostly by frequency."""
    vocabulary, before = tokenizer.get_vocab(), token_ids(tokenizer, "a")
    # A token's own marks, such as `</w>` or `##`, are no part of its word.
    found = ((vocabulary[each], _LETTERS.search(each)) for each in vocabulary)
    candidates = sorted((token, match[0]) for token, match in found if match)
    words: dict[str, None] = {}
    for start in range(0, len(candidates), _COMMON_WORDS):
        batch = candidates[start : start + _COMMON_WORDS]
        # After another word, since some tokenizers mark the space and others the word's end.
        rows = tokenizer([f"a {word}" for _, word in batch], add_special_tokens=False).input_ids
        words |= {
            word: None
            for (token, word), row in zip(batch, rows, strict=True)
            if row == [*before, token]
        }
        if len(words) >= _COMMON_WORDS:
            break
    return list(words)[:_COMMON_WORDS]


def token_ids(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer(encodable(text), add_special_tokens=False, verbose=False).input_ids)


def encodable(text: str) -> str:
    """Tokenizers refuse lone surrogates."""
    return text.encode(errors="replace").decode()
