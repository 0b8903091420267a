"""An adapter's content, apart from the names and scales under which it was loaded."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, Self

import safetensors.torch
import torch
from safetensors import SafetensorError

from sentinel_core.encoding import Record, decode, encode
from sentinel_core.errors import InputError
from sentinel_diffusion.contents import digest_of, tensor_hashes

EMBEDDING, LORA = "embedding", "lora"


class Description(Record, frozen=True, kw_only=True):
    """What an adapter has besides its tensors. `kind` is `embedding`, or PEFT's name for it."""

    version: Literal[1] = 1
    kind: str
    # A LoRA's factor in each `component/layer.` at scale 1: alpha over rank.
    factors: dict[str, float] = {}  # noqa: RUF012
    # How an embedding's `component/token` is matched in a text.
    tokens: dict[str, dict[str, bool]] = {}  # noqa: RUF012


@dataclass(frozen=True, eq=False, repr=False)
class Adapter:
    """A LoRA or an embedding. Its tensors are copies on the host, named `component/...`."""

    description: Description
    tensors: Mapping[str, torch.Tensor]

    @cached_property
    def digest(self) -> str:
        return digest_of([self.description, tensor_hashes(self.tensors)])

    def to_bytes(self) -> bytes:
        """A safetensors file."""
        metadata = {"sentinel": encode(self.description).decode()}
        return safetensors.torch.save(dict(self.tensors), metadata)

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        try:
            tensors = safetensors.torch.load(data)
            header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
            described = header["__metadata__"]["sentinel"]
        except (SafetensorError, KeyError, ValueError, RuntimeError, TypeError):
            raise InputError("an adapter is not safetensors with a description") from None
        return cls(decode(described, Description, "an adapter's description"), tensors)


def host_copy(tensor: torch.Tensor) -> torch.Tensor:
    """A copy that outlasts the adapter's unloading, or another's being swapped into its place."""
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
