"""What a model digest covers, and how. The inspection enclave hashes what it gets in this way."""

import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import tokenizers
import torch
from blake3 import blake3

from sentinel_core.encoding import encode
from sentinel_diffusion.settings import changed_config, plain

# They decide what an encoder sees of a prompt, but are no part of the tokenizer's own description.
TOKENIZER_SETTINGS = ("model_max_length", "pad_token", "padding_side", "truncation_side")
# How an added token is matched in a text.
TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")
# A longer text in a tokenizer's description is data, and no setting.
_SETTING_CHARACTERS = 32
# Threads cost more than they save on less.
_PARALLEL_BYTES = 2**20


def raw_bytes(tensor: torch.Tensor) -> memoryview:
    return tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    return getattr(module, "_orig_mod", module)


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    tensors = uncompiled(module).state_dict()
    return {name.replace("_orig_mod.", ""): tensor for name, tensor in tensors.items()}


def config_of(module: torch.nn.Module, tokens: int | None = None) -> dict[str, Any] | None:
    """The settings that differ from the class's defaults, to which a new release may add.

    `tokens` stands in for a text encoder's size of vocabulary, which embeddings change.
    """
    config = getattr(uncompiled(module), "config", None)
    if config is None:
        return None
    if not hasattr(config, "to_diff_dict"):
        return changed_config(uncompiled(module))
    settings = without_provenance(config.to_dict() | ({"vocab_size": tokens} if tokens else {}))
    defaults = without_provenance(type(config)().to_dict())
    changed = {
        name: value for name, value in settings.items() if defaults.get(name, value) != value
    }
    return changed | {"model_type": config.model_type}


def tokenizer_settings(tokenizer: Any) -> dict[str, Any]:
    return {name: plain(getattr(tokenizer, name, None)) for name in TOKENIZER_SETTINGS}


def tokenizer_description(tokenizer: Any, without: Collection[int] = ()) -> dict[str, Any]:
    """All that decides a text's tokens, but for the added tokens with the ids in `without`."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer_settings(tokenizer) | {"vocabulary": tokenizer.get_vocab()}
    whole = json.loads(tokenizer.backend_tokenizer.to_str())
    # Each call sets the padding and truncation, and no prompt is decoded.
    steps = ("normalizer", "pre_tokenizer", "model", "post_processor")
    backend = {name: whole[name] for name in steps}
    _drop_defaults(backend)
    backend["added_tokens"] = [
        {name: token[name] for name in ("id", "content", "special", *TOKEN_FLAGS)}
        for token in whole["added_tokens"]
        if token["id"] not in without
    ]
    return tokenizer_settings(tokenizer) | {"backend": backend}


def tensor_hashes(tensors: Mapping[str, torch.Tensor]) -> dict[str, list[Any]]:
    return {
        name: [
            str(tensor.dtype),
            list(tensor.shape),
            blake3(
                raw_bytes(tensor), max_threads=blake3.AUTO if tensor.nbytes > _PARALLEL_BYTES else 1
            ).hexdigest(),
        ]
        for name, tensor in tensors.items()
    }


def network_digest(
    config: Mapping[str, Any] | None, notes: Sequence[Any], tensors: Mapping[str, torch.Tensor]
) -> str:
    """`notes` is what neither config nor tensors show, and is empty for a stock network."""
    return digest_of([config, notes, tensor_hashes(tensors)])


def digest_of(value: object) -> str:
    return blake3(encode(value)).hexdigest()


def without_provenance(config: dict[str, Any]) -> dict[str, Any]:
    return {
        name: without_provenance(value) if isinstance(value, dict) else plain(value)
        for name, value in ((str(key), each) for key, each in config.items())
        if not name.startswith("_")
        and name not in ("architectures", "dtype", "transformers_version")
    }


def _drop_defaults(backend: dict[str, Any]) -> None:
    """Removes each setting without which the library builds the same tokenizer."""
    model = backend["model"]
    data = {name: model[name] for name in ("vocab", "merges") if name in model}
    # Next to no vocabulary, so that each trial is quick. A list must reach its unknown token.
    few = {} if isinstance(data["vocab"], dict) else data["vocab"][: (model["unk_id"] or 0) + 1]
    model |= dict.fromkeys(data, ()) | {"vocab": few}
    built = _built(backend)
    for holder, name in list(_settings(backend)) if built else ():
        value = holder.pop(name)
        if _built(backend) != built:
            holder[name] = value
    model |= data


def _settings(part: Any) -> Iterator[tuple[dict[str, Any], str]]:
    if isinstance(part, list):
        for each in part:
            yield from _settings(each)
    elif isinstance(part, dict):
        for name, value in sorted(part.items()):
            if isinstance(value, dict | list | tuple):
                yield from _settings(value)
            elif name != "type" and len(str(value)) <= _SETTING_CHARACTERS:
                yield part, name


def _built(backend: dict[str, Any]) -> object:
    try:
        return json.loads(tokenizers.Tokenizer.from_str(json.dumps(backend)).to_str())
    except Exception:  # The library has no class of its own for them.
        return None
