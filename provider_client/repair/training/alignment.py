"""Lines a clean prompt's tokens up with those of its triggered twin."""

from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import Any

import torch
from torch import Tensor

from provider_client.repair.prompt.pairs import Pair
from sentinel_diffusion.backbone.base import Backbone, Text
from sentinel_diffusion.backbone.tokens import encodable


def clip_part(backbone: Backbone, text: Text, part: str, places: Tensor | None = None) -> Tensor:
    """What the CLIP encoders made of `part`, with a token axis, in the order of `places`."""
    if part == "pooled":
        return text[part][:, None]
    # SD3 appends T5's tokens to CLIP's.
    states = text[part][:, : backbone.pipe.tokenizer.model_max_length]
    return states if places is None else states.take_along_dim(places[..., None], dim=1)


def clean_places(tokenizer: Any, pairs: Sequence[Pair]) -> Tensor:
    """For each position of a triggered prompt, the clean prompt's position that it should copy."""
    return torch.tensor([_places(tokenizer, pair) for pair in pairs])


def _places(tokenizer: Any, pair: Pair) -> list[int]:
    # As the pipeline tokenizes, with whatever special tokens this tokenizer adds.
    texts = [encodable(pair.triggered), encodable(pair.clean)]
    triggered, clean = tokenizer(texts, truncation=True).input_ids
    places: list[int] = []
    matcher = SequenceMatcher(None, triggered, clean, autojunk=False)
    for _, start, end, first, stop in matcher.get_opcodes():
        # The trigger's own tokens copy the word that they replace, or else the one before them.
        places += [max(0, min(first + offset, stop - 1)) for offset in range(end - start)]
    length = tokenizer.model_max_length
    padding = (min(max(at, len(clean)), length - 1) for at in range(len(places), length))
    return [*places, *padding]
