"""The seam between the exchange, which both enclaves share, and the work that each does."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from enclave.runtime.base import Runtime
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.report import Result
from sentinel_core.documents.request import Request
from sentinel_core.documents.signing import Signed
from sentinel_core.v1 import enclave_pb2 as wire


@dataclass(frozen=True, repr=False)
class Session:
    """A request that both parties have signed for this stream."""

    stream_key: bytes
    request: Request
    signed_request: Signed
    signed_consent: Signed
    follows: str | None


@dataclass(frozen=True, repr=False)
class Answered:
    """`private` goes to the provider alone, as does the `opening` of withheld statuses."""

    result: Result
    private: bytes = b""
    earlier: Bundle | None = None
    opening: bytes = b""


class Work(Protocol):
    """Made before the provider sends any data, so a wrong kind of request is refused in time."""

    ready: wire.Ready

    def answer(self, reader: Reader) -> Answered: ...


WorkFactory = Callable[[Session, Runtime], Work]
