"""Packs loaded components for the inspection enclave. No file of the model is read."""

from collections.abc import Iterator, Mapping
from typing import Any

import safetensors.torch
import torch

from inspection_enclave.model import allowed
from inspection_enclave.model.building import require_fit
from inspection_enclave.model.shipment import Network, Shipment, Tokenizer, Withheld, as_blob
from sentinel_core.crypto.cipher import Bytes
from sentinel_core.encoding import encode
from sentinel_core.errors import InputError
from sentinel_core.limits import MIB
from sentinel_diffusion.contents import config_of, tensors_of, tokenizer_description, uncompiled
from sentinel_diffusion.digest import adapter_states, component_digests

# Both sides hold a few copies of one shard.
_SHARD_BYTES = 64 * MIB

Shard = dict[str, torch.Tensor]


class SerialisedModel:
    """Raises if the enclave would refuse the model, before any of it is sent."""

    def __init__(
        self, components: Mapping[str, Any], config: Mapping[str, Any] | None = None
    ) -> None:
        self._shards: list[Shard] = []
        digests = sorted(component_digests(components).items())
        self._shipment = Shipment(
            components={
                name: Withheld(digest=digest)
                if name in allowed.WITHHELD
                else self._describe(name, components[name])
                for name, digest in digests
            },
            force_zeros_for_empty_prompt=(config or {}).get("force_zeros_for_empty_prompt", True),
        )
        self._shipment.require_allowed()

    def plaintext(self) -> Iterator[Bytes]:
        yield from as_blob(encode(self._shipment))
        for shard in self._shards:
            # Copies, since safetensors refuses tied weights.
            copies = {
                name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
                for name, tensor in shard.items()
            }
            yield from as_blob(safetensors.torch.save(copies))

    def _describe(self, name: str, component: Any) -> Network | Tokenizer:
        if not isinstance(component, torch.nn.Module):
            if not hasattr(component, "backend_tokenizer"):
                raise InputError(f"the model's {name} is not a tokenizer that can be inspected")
            return Tokenizer(description=tokenizer_description(component))
        if adapter_states(component.modules()):
            raise InputError(
                f"the model's {name} has a LoRA, which cannot be inspected; fuse and unload it, "
                "and describe the fused model"
            )
        tensors = tensors_of(component)
        shards = list(_in_shards(tensors))
        self._shards += shards
        network = Network(
            kind=type(uncompiled(component)).__name__,
            config=config_of(component) or {},
            tensor_bytes=sum(tensor.nbytes for tensor in tensors.values()),
            shards=len(shards),
        )
        allowed.network_class(network.kind)
        try:
            require_fit(network, tensors)
        except InputError as error:
            raise InputError(
                f"the model's {name} cannot be inspected, as {error}; serve and describe it "
                "without fused projections or quantisation"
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
