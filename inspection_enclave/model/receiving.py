"""Reads a model from the stream into memory. Nothing is built before its digest has matched."""

from dataclasses import dataclass
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError

from inspection_enclave.model.building import build_network, build_tokenizer
from inspection_enclave.model.shipment import Network, Shipment, Tokenizer, read_blob
from sentinel_core.crypto.cipher import Reader
from sentinel_core.encoding import decode
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.limits import LIMITS, MIB
from sentinel_diffusion.contents import digest_of, network_digest

_HEADER_BYTES = 4 * MIB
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
    if digest_of(digests) != digest:
        raise VerificationError(f"the weights that came are not those of model {digest[:16]}")

    components = {}
    for name, part in shipment.components.items():
        try:
            if isinstance(part, Network):
                components[name] = build_network(part, tensors[name])
            elif isinstance(part, Tokenizer):
                components[name] = build_tokenizer(part)
        except BaseException as error:
            # A panic in tokenizers is no Exception. Any message would show the host the model.
            cause = error if isinstance(error, InputError) else type(error).__name__
            raise InputError(f"the model's {name} cannot be built: {cause}") from None
    return ReceivedModel(shipment, components)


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
