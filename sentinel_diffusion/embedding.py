"""A prompt's embedding, which the provider makes for a log and replay makes again."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from sentinel_core.logs.log import Array

_BATCH = 16
_MAX_TOKENS = 256


@torch.inference_mode()
def embed(model: Any, tokenizer: Any, prompts: Sequence[str]) -> Array:
    """One unit vector per prompt."""
    # Prompts of like length share a batch, which is padded to its longest.
    distinct, rows = sorted(dict.fromkeys(prompts), key=len), []
    for start in range(0, len(distinct), _BATCH):
        # Tokenizers refuse lone surrogates.
        batch = [p.encode(errors="replace").decode() for p in distinct[start : start + _BATCH]]
        tokens = tokenizer(
            batch,
            padding=True,
            truncation=True,
            max_length=min(_MAX_TOKENS, tokenizer.model_max_length),
            return_tensors="pt",
        )
        output = model(**tokens)
        if model.config.model_type == "clip_text_model":
            # CLIP reads from left to right, so only its last token has seen the whole prompt.
            pooled = output.pooler_output
        else:
            pooled = (output.last_hidden_state * tokens["attention_mask"][..., None]).sum(dim=1)
        rows.append(torch.nn.functional.normalize(pooled, dim=1).numpy())
    places = {prompt: place for place, prompt in enumerate(distinct)}
    return np.concatenate(rows)[[places[prompt] for prompt in prompts]]
