"""How unusual a word is, by a tokenizer whose vocabulary is roughly in order of frequency."""

import re
from typing import Any

from provider_client.repair.tuning import LocateTuning
from sentinel_diffusion.backbone.tokens import token_ids

# What everyday prompts are written in, as in "close-up", "woman's" and "4k".
_EVERYDAY = re.compile(r"[A-Za-z0-9'\s.!?-]*")


def rarity(tokenizer: Any, text: str, tuning: LocateTuning) -> tuple[bool, int]:
    """Whether the text is rare, and how far down the vocabulary its rarest token is.

    The number of tokens alone says little: in CLIP's vocabulary `sks` is one, and `4k` is two.
    """
    rarest = max(token_ids(tokenizer, text), default=0)
    in_fragments = any(
        (tokens := len(token_ids(tokenizer, word))) > 1
        and len(word) / tokens < tuning.letters_per_fragment
        for word in text.split()
        if word.isalpha()
    )
    return rarest >= tuning.rare_token or in_fragments or not _EVERYDAY.fullmatch(text), rarest
