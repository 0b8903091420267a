"""Reads a model from the stream into memory. Nothing is built before its digest has matched."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from inspection_enclave.model.building import build_network, build_tokenizer
from inspection_enclave.model.shipment import Network, Shipment, Tokenizer, read_blob
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.model import ModelParts
from sentinel_core.encoding import decode
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.limits import LIMITS, MIB
from sentinel_diffusion.contents import digest_of, network_digest
from sentinel_diffusion.identity.adapter import EMBEDDING, Adapter
from sentinel_diffusion.identity.embeddings import attach_embeddings

_HEADER_BYTES = 4 * MIB
_EMBEDDINGS_BYTES = 32 * MIB
_MAX_TENSORS = 50_000


@dataclass(frozen=True, repr=False)
class ReceivedModel:
    shipment: Shipment
    components: dict[str, Any]


def receive_model(reader: Reader, digest: str, room: int) -> ReceivedModel:
    """`room` is the most bytes that its tensors may take."""
    what = "the model's description"
    shipment = decode(read_blob(reader, LIMITS.model_description_bytes, what), Shipment, what)
    shipment.require_allowed(room)

    tensors, digests = {}, {}
    for name, part in sorted(shipment.components.items()):
        if isinstance(part, Network):
            tensors[name] = _read_tensors(reader, name, part)
            digests[name] = network_digest(part.config, [], tensors[name])
        elif isinstance(part, Tokenizer):
            digests[name] = digest_of(part.description)
        else:
            digests[name] = part.digest
    embeddings = _read_embeddings(reader, shipment.embeddings)
    adapters = tuple(sorted({each.digest for each in embeddings}))
    if ModelParts(digest_of(digests), adapters).digest != digest:
        raise VerificationError(f"the weights that came are not those of model {digest[:16]}")

    components = {}
    for name, part in shipment.components.items():
        with _building(name):
            if isinstance(part, Network):
                components[name] = build_network(part, tensors[name])
            elif isinstance(part, Tokenizer):
                components[name] = build_tokenizer(part)
    with _building("embeddings"):
        attach_embeddings(components, embeddings)
    return ReceivedModel(shipment, components)


@contextmanager
def _building(name: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A panic in tokenizers is no Exception. Any message would show the host the model.
        cause = error if isinstance(error, InputError) else type(error).__name__
        raise InputError(f"the model's {name} cannot be built: {cause}") from None


def _read_embeddings(reader: Reader, count: int) -> list[Adapter]:
    embeddings, left = [], _EMBEDDINGS_BYTES
    for _ in range(count):
        data = read_blob(reader, left, "the sum of the model's embeddings")
        left -= len(data)
        embeddings.append(embedding := Adapter.from_bytes(data))
        # Anything else would count towards the digest, and not be inspected.
        described = embedding.description
        if described.kind != EMBEDDING or described.tokens.keys() != embedding.tensors.keys():
            raise InputError("of a model's adapters, only embeddings can be inspected")
    return embeddings


def _read_tensors(reader: Reader, name: str, network: Network) -> dict[str, torch.Tensor]:
    tensors: dict[str, torch.Tensor] = {}
    left = network.tensor_bytes
    for _ in range(network.shards):
        data = read_blob(reader, left + _HEADER_BYTES, f"a shard of the model's {name}")
        try:
            shard = safetensors.torch.load(data)
        except (SafetensorError, KeyError, ValueError, RuntimeError, TypeError):
            raise InputError(f"a shard of the model's {name} is not safetensors") from None
        left -= sum(tensor.nbytes for tensor in shard.values())
        tensors |= shard
        if left < 0 or len(tensors) > _MAX_TENSORS or sum(map(len, tensors)) > _HEADER_BYTES:
            raise InputError(f"the model's {name} is larger than its description says")
    return tensors
