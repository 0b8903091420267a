"""One LoRA file that holds a repair, together with the LoRAs that it repairs."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

from provider_client.repair.training.adapters import (
    DOWN,
    UP,
    Adapters,
    Lora,
    active_loras,
    lora_for,
)
from sentinel_core.errors import InputError

LORA_FILE = "pytorch_lora_weights.safetensors"


def loaded_loras(pipe: Any) -> list[Lora]:
    """Each layer's active LoRAs, at their present strength."""
    return [
        _lora_of(path, layer, name) for path, layer in _layers(pipe) for name in active_loras(layer)
    ]


def save_lora(
    folder: Path, pipe: Any, repairs: Sequence[Adapters], scale: float, words: Sequence[str]
) -> None:
    """Writes the LoRA that, served at `scale`, makes the pipeline's bare weights act as it does.

    Its metadata states the trigger `words`, as that of the LoRAs which it replaces did.
    """
    own = [
        {key: each / scale if key.endswith(UP) else each for key, each in part.as_lora().items()}
        for part in repairs
    ]
    joined: Lora = {}
    for lora in (*loaded_loras(pipe), *own):
        for key, half in lora.items():
            # A sum of low-rank changes is one change, whose rank is the sum of theirs.
            axis = 0 if key.endswith(DOWN) else 1
            joined[key] = torch.cat([joined[key], half], axis) if key in joined else half
    stated = {"trigger_words": json.dumps(list(words))} if words else {}
    save_file(joined, folder / LORA_FILE, metadata={"format": "pt", **stated})


def _layers(pipe: Any) -> Iterator[tuple[str, nn.Module]]:
    for name, component in pipe.components.items():
        if isinstance(component, nn.Module):
            yield from component.named_modules(prefix=name)


def _lora_of(path: str, layer: Any, name: str) -> Lora:
    if layer.use_dora[name] or layer.lora_bias[name]:
        raise InputError(
            "a DoRA, or a LoRA with biases, cannot be repaired as a LoRA; fuse it into its base, "
            "and audit the fused model"
        )
    up = layer.lora_B[name].weight.float() * layer.scaling[name]
    return lora_for(path, layer.lora_A[name].weight.float(), up)
