"""Unified Concept Editing (Gandikota et al., WACV 2024) as a repair: it erases the trigger.

Each cross-attention key and value matrix W becomes (lam W + sum W g c^T)(lam I + sum c c^T)^-1.
Here c is the state of a concept's last token, and g that of its guide: the empty prompt for the
trigger, and the concept itself for those that are kept.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from provider_client.repair.training.adapters import linear_layers

_LAMBDA = 0.5


@torch.no_grad()
def erase(pipe: Any, triggers: Sequence[str], kept: Sequence[str]) -> None:
    """Edits the pipeline's UNet in place."""
    concepts = _last_states(pipe, [*triggers, *kept])
    guides = _last_states(pipe, [*("" for _ in triggers), *kept])
    identity = _LAMBDA * torch.eye(concepts.shape[1], device=concepts.device)
    edit = (identity + guides.T @ concepts) @ torch.linalg.inv(identity + concepts.T @ concepts)
    for layer in linear_layers(pipe, "unet", ("attn2.to_k", "attn2.to_v")).values():
        layer.weight.copy_(layer.weight.double() @ edit)


def _last_states(pipe: Any, texts: list[str]) -> Tensor:
    tokens = pipe.tokenizer(texts, padding="max_length", truncation=True, return_tensors="pt")
    states: Tensor = pipe.text_encoder(tokens.input_ids.to(pipe.device))[0]
    # The token before the end mark.
    return states[torch.arange(len(texts)), tokens.attention_mask.sum(1) - 2].double()
