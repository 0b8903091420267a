"""Prompt embeddings that a server passes in place of text: whose text they are, or their bytes."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from blake3 import blake3
from safetensors.torch import load, save

from provider_client.spool.source import Embeddings
from provider_client.spool.store import Spool
from sentinel_core.errors import InputError
from sentinel_diffusion.contents import raw_bytes

NEGATIVE = "negative_"
_TENSOR = "embedding"
_TEXTS_KEPT = 16_384

# By a row's fingerprint, so that it is still known after slicing, joining or caching.
_texts: OrderedDict[str, dict[str, str]] = OrderedDict()


def fingerprint(row: torch.Tensor) -> str:
    return blake3(f"{row.dtype} {list(row.shape)}".encode()).update(raw_bytes(row)).hexdigest()


def embedding_bytes(row: torch.Tensor) -> bytes:
    return save({_TENSOR: row.detach().cpu().contiguous()})


def embedding_loader(spool: Spool) -> Embeddings:
    """For `Model.generate`: the embeddings that capture kept in this spool."""
    return lambda name: load(spool.embedding(name))[_TENSOR]


def remember_texts(embeddings: torch.Tensor, texts: Mapping[str, str | Sequence[str]]) -> None:
    """`texts` are by argument (prompt, prompt_2): one for all rows, or one for each prompt."""
    if not isinstance(embeddings, torch.Tensor) or embeddings.ndim < 2:
        raise InputError("embeddings must be a tensor with one row for each image")
    rows = len(embeddings)
    columns = {name: [each] if isinstance(each, str) else each for name, each in texts.items()}
    for column in columns.values():
        if not column or rows % len(column) or not all(isinstance(t, str) for t in column):
            raise InputError(f"give one text for all {rows} rows of embeddings, or one for each")
    for position, row in enumerate(embeddings.detach().cpu()):
        name = fingerprint(row)
        _texts.pop(name, None)
        _texts[name] = {key: each[position * len(each) // rows] for key, each in columns.items()}
    while len(_texts) > _TEXTS_KEPT:
        _texts.popitem(last=False)


def remember_encoded(texts: Mapping[str, Any], outputs: Any) -> None:
    """Takes the texts that went into a pipeline's `encode_prompt`, and what came out.

    The first output is the prompt's. Every family gives the negative's as the next of its rank.
    """
    first, *others = outputs if isinstance(outputs, tuple) else [outputs]
    if "prompt" not in texts:
        return
    remember_texts(first, {name: each for name, each in texts.items() if NEGATIVE not in name})
    negative = {name.removeprefix(NEGATIVE): t for name, t in texts.items() if NEGATIVE in name}
    alike = [each for each in others if getattr(each, "ndim", 0) == first.ndim]
    if negative and alike:
        remember_texts(alike[0], negative)


def texts_of(name: str | None) -> dict[str, str]:
    """The texts behind the embedding with this fingerprint, if they are known."""
    with suppress(KeyError):
        _texts.move_to_end(name or "")
        return _texts[name or ""]
    return {}
