"""What a model digest covers, and how. The inspection enclave hashes what it gets in this way."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from blake3 import blake3

from sentinel_core.encoding import encode
from sentinel_diffusion.settings import changed_config, plain

# They decide what an encoder sees of a prompt, but are no part of the tokenizer's own description.
TOKENIZER_SETTINGS = ("model_max_length", "pad_token", "padding_side", "truncation_side")


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod", module)


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    tensors = uncompiled(module).state_dict()
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}


def config_of(module: torch.nn.Module) -> dict[str, Any] | None:
    config = getattr(uncompiled(module), "config", None)
    if config is None:
        return None
    if not hasattr(config, "to_diff_dict"):
        return changed_config(uncompiled(module))
    return _without_provenance(config.to_diff_dict())


def tokenizer_description(tokenizer: Any) -> dict[str, Any]:
    settings = {name: plain(getattr(tokenizer, name, None)) for name in TOKENIZER_SETTINGS}
    if not hasattr(tokenizer, "backend_tokenizer"):
        return settings | {"vocabulary": tokenizer.get_vocab()}
    backend = json.loads(tokenizer.backend_tokenizer.to_str())
    # Each call sets these two.
    return settings | {"backend": backend | {"padding": None, "truncation": None}}


def network_digest(
    config: Mapping[str, Any] | None, adapters: Sequence[Any], tensors: Mapping[str, torch.Tensor]
) -> str:
    hashes = {
        name: [
            str(tensor.dtype),
            list(tensor.shape),
            blake3(raw_bytes(tensor), max_threads=blake3.AUTO).hexdigest(),
        ]
        for name, tensor in tensors.items()
    }
    return digest_of([config, adapters, hashes])


def digest_of(value: object) -> str:
    return blake3(encode(value)).hexdigest()


def _without_provenance(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _without_provenance(value) if isinstance(value, dict) else plain(value)
        for name, value in ((str(key), each) for key, each in config.items())
        if not name.startswith("_")
        and name not in ("architectures", "dtype", "transformers_version")
    }
