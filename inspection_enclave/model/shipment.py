"""How a model travels: a description in JSON, and then its tensors in shards of safetensors."""

from collections.abc import Iterator
from typing import Annotated, Any

import msgspec

from inspection_enclave.model import allowed
from sentinel_core.crypto.cipher import Bytes, Reader, framed
from sentinel_core.encoding import Count, Hex256, Record
from sentinel_core.errors import InputError
from sentinel_core.limits import GIB, LIMITS, MIB
from sentinel_core.v1.inspection_pb2 import Blob

ComponentName = Annotated[str, msgspec.Meta(pattern=r"\A[a-z][a-z0-9_]{0,39}\Z")]


class Network(Record, frozen=True, kw_only=True, tag="network"):
    """A network's class and config, and the size of its tensors."""

    kind: str
    config: dict[str, Any]
    tensor_bytes: Count
    shards: Annotated[int, msgspec.Meta(ge=1, le=100_000)]


class Tokenizer(Record, frozen=True, kw_only=True, tag="tokenizer"):
    """A tokenizer, as its digest covers it."""

    description: dict[str, Any]


class Withheld(Record, frozen=True, kw_only=True, tag="withheld"):
    """A component that only a digest of version 1 covers."""

    digest: Hex256


class Scheduler(Record, frozen=True, kw_only=True):
    """The scheduler that a model came with. It tells what a parent's denoiser predicts."""

    kind: str
    config: dict[str, Any]


class Shipment(Record, frozen=True, kw_only=True):
    """The shards follow in the order of their networks' names, and then the adapters.

    A model without components has the base of the stream's first model.
    """

    components: Annotated[
        dict[ComponentName, Network | Tokenizer | Withheld], msgspec.Meta(max_length=16)
    ]
    adapters: Annotated[int, msgspec.Meta(ge=0, le=LIMITS.adapters)] = 0
    scheduler: Scheduler | None = None
    # The one setting of a pipeline itself that moves its predictions. Only SDXL has it.
    force_zeros_for_empty_prompt: bool = True

    @property
    def tensor_bytes(self) -> int:
        networks = [each for each in self.components.values() if isinstance(each, Network)]
        return sum(each.tensor_bytes for each in networks)

    def require_allowed(self, room: int = LIMITS.weights_bytes) -> None:
        for name, component in self.components.items():
            if isinstance(component, Network):
                allowed.network_class(component.kind)
            elif isinstance(component, Withheld) and name not in allowed.WITHHELD:
                raise InputError(f"an inspection needs the model's {name}")
        if self.tensor_bytes > room:
            raise InputError(
                f"the weights take {self.tensor_bytes / GIB:.1f} GiB, and the enclave has room "
                f"for {room / GIB:.1f}"
            )


def as_blob(data: bytes) -> Iterator[Bytes]:
    """The bytes after their size, for `read_blob`."""
    yield framed(Blob(size=len(data)))
    yield data


def read_blob(reader: Reader, limit: int, what: str) -> bytes:
    """The next blob of a stream, unless it is larger than the limit."""
    size = reader.message(Blob).size
    if size > limit:
        raise InputError(f"{what} is over its limit of {limit / MIB:.0f} MiB")
    return reader.take(size)
