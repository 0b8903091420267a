"""Reads a model from the stream into memory. Nothing is built before its digest has matched."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import safetensors.torch
import torch
from msgspec.structs import replace
from safetensors import SafetensorError

from inspection_enclave.model.building import (
    attach_adapters,
    build_network,
    build_pipeline,
    build_tokenizer,
)
from inspection_enclave.model.shipment import Network, Shipment, Tokenizer, read_blob
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.model import ModelParts
from sentinel_core.encoding import decode
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.limits import LIMITS, MIB
from sentinel_core.logs.profile import Sampler
from sentinel_diffusion.contents import digest_of, network_digest
from sentinel_diffusion.identity.adapter import Adapter

_HEADER_BYTES = 4 * MIB
_MAX_TENSORS = 50_000
_DESCRIPTION = "the model's description"


@dataclass(frozen=True, repr=False)
class _Base:
    shipment: Shipment
    tensors: Mapping[str, Mapping[str, torch.Tensor]]
    digest: str


@dataclass(repr=False)
class ReceivedModel:
    """A base and its adapters. `size` is the bytes that it adds to the enclave's memory.

    Only a model that `receive_model` gave has its `components` built already.
    """

    base: _Base
    adapters: Sequence[Adapter]
    size: int
    components: dict[str, Any] = field(default_factory=dict)

    def built(self) -> dict[str, Any]:
        """Its networks and tokenizers. Models of one base share their tensors."""
        if self.components:
            return self.components
        components = {}
        for name, part in self.base.shipment.components.items():
            with _building(name):
                if isinstance(part, Network):
                    components[name] = build_network(part, self.base.tensors[name])
                elif isinstance(part, Tokenizer):
                    components[name] = build_tokenizer(part)
        with _building("adapters"):
            attach_adapters(components, self.adapters)
        return components

    def pipeline(self, sampler: Sampler, components: Mapping[str, Any]) -> Any:
        """A pipeline around what `built` gave."""
        return build_pipeline(sampler, self.base.shipment, components)

    def own_sampler(self, sampler: Sampler) -> Sampler:
        """The sampler with the scheduler that came with this model, as a parent runs."""
        own = self.base.shipment.scheduler
        return replace(sampler, scheduler=own.kind, scheduler_config=own.config) if own else sampler


def receive_model(reader: Reader, digest: str, room: int) -> ReceivedModel:
    """Reads and builds the model with this digest. `room` is the most bytes that it may take."""
    data = read_blob(reader, LIMITS.model_description_bytes, _DESCRIPTION)
    model = _read_model(reader, decode(data, Shipment, _DESCRIPTION), digest, room)
    model.components = model.built()
    return model


def receive_further_model(
    reader: Reader, digest: str, room: int, first: ReceivedModel
) -> ReceivedModel | None:
    """Reads a model that may share the base of the first. None if the provider lacks it."""
    data = read_blob(reader, LIMITS.model_description_bytes, _DESCRIPTION)
    if not data:
        return None
    shipment = decode(data, Shipment, _DESCRIPTION)
    return _read_model(reader, shipment, digest, room, None if shipment.components else first.base)


def _read_model(
    reader: Reader, shipment: Shipment, digest: str, room: int, shared: _Base | None = None
) -> ReceivedModel:
    shipment.require_allowed(room)
    base, size, adapters = shared or _read_base(reader, shipment), shipment.tensor_bytes, []
    for _ in range(shipment.adapters):
        data = read_blob(reader, room - size, "an adapter of the model")
        size += len(data)
        adapters.append(Adapter.from_bytes(data))
    digests = tuple(sorted({each.digest for each in adapters}))
    # An adapter that came twice would act twice.
    if ModelParts(base.digest, digests).digest != digest or len(digests) < len(adapters):
        raise VerificationError(f"the weights that came are not those of model {digest[:16]}")
    return ReceivedModel(base, sorted(adapters, key=lambda each: each.digest), size)


def _read_base(reader: Reader, shipment: Shipment) -> _Base:
    tensors, digests = {}, {}
    for name, part in sorted(shipment.components.items()):
        if isinstance(part, Network):
            tensors[name] = _read_tensors(reader, name, part)
            digests[name] = network_digest(part.config, [], tensors[name])
        elif isinstance(part, Tokenizer):
            digests[name] = digest_of(part.description)
        else:
            digests[name] = part.digest
    return _Base(shipment, tensors, digest_of(digests))


@contextmanager
def _building(name: str) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        # A panic in tokenizers is no Exception. Any message would show the host the model.
        cause = error if isinstance(error, InputError) else type(error).__name__
        raise InputError(f"the model's {name} cannot be built: {cause}") from None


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
