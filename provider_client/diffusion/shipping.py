"""Packs loaded components for the inspection enclave. No file of the model is read."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import safetensors.torch
import torch

from inspection_enclave.model import allowed
from inspection_enclave.model.building import require_attachable, require_fit
from inspection_enclave.model.shipment import (
    Network,
    Scheduler,
    Shipment,
    Tokenizer,
    Withheld,
    as_blob,
)
from provider_client.diffusion.encoder import ENCODER_NETWORK
from sentinel_core.crypto.cipher import Bytes
from sentinel_core.encoding import encode
from sentinel_core.errors import InputError
from sentinel_core.limits import MIB
from sentinel_diffusion.contents import tensors_of, tokenizer_description, uncompiled
from sentinel_diffusion.digest import Snapshot
from sentinel_diffusion.identity.adapter import Adapter, host_copy
from sentinel_diffusion.identity.former import former_config, former_tokenizer
from sentinel_diffusion.identity.fused import fused_layers
from sentinel_diffusion.interception import stock_class
from sentinel_diffusion.settings import changed_config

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
        former = withheld is not None or ENCODER_NETWORK in components
        if former and snapshot.loras:
            raise InputError(
                "a model with a LoRA cannot be inspected under the digest of an earlier release; "
                "describe it again"
            )
        if any(fused_layers(each.layers) for each in snapshot.networks.values()):
            raise InputError(
                "a LoRA is fused into the given pipeline, so its base cannot be sent; unfuse it, "
                "or give the model's location"
            )
        self._adapters = _attachable([] if former else snapshot.adapters)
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
        scheduler = components.get("scheduler")
        self._shipment = Shipment(
            components=parts,
            adapters=len(self._adapters),
            scheduler=Scheduler(
                kind=stock_class(scheduler).__name__, config=changed_config(scheduler)
            )
            if scheduler is not None
            else None,
            force_zeros_for_empty_prompt=(config or {}).get("force_zeros_for_empty_prompt", True),
        )
        self._shipment.require_allowed()

    @classmethod
    def on_the_same_base(cls, adapters: Sequence[Adapter]) -> Self:
        """The model that has these adapters on the base of the stream's first model."""
        model = cls({})
        model._adapters = _attachable(adapters)
        model._shipment = Shipment(components={}, adapters=len(adapters))
        return model

    def plaintext(self) -> Iterator[Bytes]:
        """The model's part of a stream."""
        yield from as_blob(encode(self._shipment))
        for shard in self._shards:
            # Copies, since safetensors refuses tied weights.
            copies = {name: host_copy(tensor) for name, tensor in shard.items()}
            yield from as_blob(safetensors.torch.save(copies))
        for adapter in self._adapters:
            yield from as_blob(adapter.to_bytes())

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


def _attachable(adapters: Sequence[Adapter]) -> Sequence[Adapter]:
    for adapter in adapters:
        require_attachable(adapter)
    return adapters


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
