"""Packs loaded components for the inspection enclave. No file of the model is read."""

from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch

from inspection_enclave.model import allowed
from inspection_enclave.model.building import require_fit
from inspection_enclave.model.shipment import Network, Shipment, Tokenizer, Withheld, as_blob
from provider_client.diffusion.encoder import ENCODER_NETWORK
from sentinel_core.crypto.cipher import Bytes
from sentinel_core.encoding import encode
from sentinel_core.errors import InputError
from sentinel_core.limits import MIB
from sentinel_diffusion.contents import tensors_of, tokenizer_description, uncompiled
from sentinel_diffusion.digest import Snapshot
from sentinel_diffusion.identity.adapter import host_copy
from sentinel_diffusion.identity.former import former_config, former_tokenizer

# Both sides hold a few copies of one shard.
_SHARD_BYTES = 64 * MIB

Shard = dict[str, torch.Tensor]


class SerialisedModel:
    """Raises if the enclave would refuse the model, before any of it is sent.

    With `withheld`, the digests of its optional components, it has a digest of version 1.
    """

    def __init__(
        self,
        components: Mapping[str, Any],
        config: Mapping[str, Any] | None = None,
        withheld: Mapping[str, str] | None = None,
    ) -> None:
        self._shards: list[Shard] = []
        snapshot = Snapshot(components)
        if snapshot.loras:
            raise InputError(
                "the model has a LoRA, which cannot be inspected; inspect its base, or fuse and "
                "unload the LoRA, and describe the fused model"
            )
        former = withheld is not None or ENCODER_NETWORK in components
        self._embeddings = [] if former else snapshot.embeddings
        added = {each.tokenizer: each.added for each in snapshot.vocabularies.values()}
        parts: dict[str, Network | Tokenizer | Withheld] = {
            name: Withheld(digest=digest) for name, digest in (withheld or {}).items()
        }
        for name in sorted(snapshot.components):
            each, base = components[name], snapshot.networks.get(name)
            if base and former:
                parts[name] = self._network(name, each, former_config(each), tensors_of(each))
            elif base:
                parts[name] = self._network(name, each, base.config(), base.tensors())
            elif not hasattr(each, "backend_tokenizer"):
                raise InputError(f"the model's {name} is not a tokenizer that can be inspected")
            elif former:
                parts[name] = Tokenizer(description=former_tokenizer(each))
            else:
                parts[name] = Tokenizer(
                    description=tokenizer_description(each, added.get(name, ()))
                )
        self._shipment = Shipment(
            components=parts,
            embeddings=len(self._embeddings),
            force_zeros_for_empty_prompt=(config or {}).get("force_zeros_for_empty_prompt", True),
        )
        self._shipment.require_allowed()

    def plaintext(self) -> Iterator[Bytes]:
        yield from as_blob(encode(self._shipment))
        for shard in self._shards:
            # Copies, since safetensors refuses tied weights.
            copies = {name: host_copy(tensor) for name, tensor in shard.items()}
            yield from as_blob(safetensors.torch.save(copies))
        for embedding in self._embeddings:
            yield from as_blob(embedding.to_bytes())

    def _network(
        self, name: str, module: torch.nn.Module, config: dict[str, Any] | None, tensors: Shard
    ) -> Network:
        shards = list(_in_shards(tensors))
        self._shards += shards
        network = Network(
            kind=type(uncompiled(module)).__name__,
            config=config or {},
            tensor_bytes=sum(tensor.nbytes for tensor in tensors.values()),
            shards=len(shards),
        )
        allowed.network_class(network.kind)
        try:
            require_fit(network, tensors)
        except InputError as error:
            raise InputError(
                f"the model's {name} cannot be inspected, as {error}; serve and describe it "
                "without quantisation or layers of its own"
            ) from None
        return network


def _in_shards(tensors: Shard) -> Iterator[Shard]:
    shard: Shard = {}
    size = 0
    for name, tensor in tensors.items():
        if shard and size + tensor.nbytes > _SHARD_BYTES:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard
