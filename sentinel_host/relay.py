"""The relay, which keeps letters until their readers fetch them. It can read none of them.

It runs in the host's process, so it is no part of what either party has to trust.
"""

import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc
from grpc_health.v1.health import HealthServicer
from grpc_health.v1.health_pb2_grpc import add_HealthServicer_to_server

from sentinel_core.documents.exchange.relay import Fetching, Posting
from sentinel_core.documents.signing import D, Signed
from sentinel_core.encoding import decode, sha256
from sentinel_core.errors import InputError, NoRoomError, SentinelError, VerificationError
from sentinel_core.files import write_atomically
from sentinel_core.limits import LIMITS, MIB
from sentinel_core.v1 import relay_pb2 as wire

_THREADS = 8


class Relay:
    """Letters lie in `folder`, so they outlast a restart. Only `admitted` keys are served."""

    def __init__(self, folder: Path, admitted: Callable[[], Collection[str]]) -> None:
        self._folder, self._admitted = folder, admitted
        self._lock = threading.Lock()

    def post(self, request: wire.PostRequest) -> wire.PostResponse:
        sender, posting = self._open(request.signed_posting, Posting)
        if posting.reader not in self._admitted():
            raise VerificationError("the operator has not admitted the reader's key")
        if sha256(request.letter) != posting.letter_digest:
            raise VerificationError("the letter is not the one that its sender signed for")
        if len(request.letter) > LIMITS.letter_bytes:
            raise InputError(f"a letter is at most {LIMITS.letter_bytes // MIB} MiB")
        path = self._folder / posting.reader / f"{sender}-{posting.slot}.letter"
        with self._lock:
            sizes = [p.stat().st_size for p in path.parent.glob(f"{sender}-*") if p != path]
            too_large = sum(sizes) + len(request.letter) > LIMITS.waiting_letter_bytes
            if too_large or len(sizes) >= LIMITS.waiting_letters:
                raise NoRoomError(f"{len(sizes)} letters await the reader, who must fetch them")
            write_atomically(path, [request.letter], private=True)
        return wire.PostResponse()

    def fetch(self, request: wire.FetchRequest) -> wire.FetchResponse:
        reader, fetching = self._open(request.signed_fetching, Fetching)
        stored, response = set(fetching.stored), wire.FetchResponse()
        room = LIMITS.letter_bytes
        with self._lock:
            waiting = (self._folder / reader).glob("*.letter")
            for path in sorted(waiting, key=lambda each: each.stat().st_mtime_ns):
                letter = path.read_bytes()
                if sha256(letter) in stored:
                    path.unlink()
                elif (room := room - len(letter)) >= 0 or not response.letters:
                    response.letters.append(letter)
                else:
                    break
        return response

    def _open(self, data: bytes, kind: type[D]) -> tuple[str, D]:
        signed = decode(data, Signed, "the call")
        if signed.signer not in self._admitted():
            raise VerificationError(f"the operator has not admitted the key {signed.signer[:16]}")
        return signed.signer, signed.verify(kind, [signed.signer])


def serve_relay(
    folder: Path, listen: str, admitted: Callable[[], Collection[str]]
) -> tuple[grpc.Server, str]:
    """Returns the running server and its address, in which port 0 has become a free port."""
    relay = Relay(folder, admitted)
    methods = {
        "Post": _handler(relay.post, wire.PostRequest),
        "Fetch": _handler(relay.fetch, wire.FetchRequest),
    }
    service = wire.DESCRIPTOR.services_by_name["RelayService"].full_name
    server = grpc.server(
        ThreadPoolExecutor(_THREADS),
        handlers=[grpc.method_handlers_generic_handler(service, methods)],
        maximum_concurrent_rpcs=4 * _THREADS,
        options=[
            ("grpc.max_receive_message_length", LIMITS.letter_bytes + MIB),
            ("grpc.so_reuseport", 0),
            # A caller who stays silent must not keep a thread.
            ("grpc.max_connection_age_ms", int(LIMITS.handshake_seconds * 1000)),
            ("grpc.max_connection_age_grace_ms", int(LIMITS.idle_seconds * 1000)),
        ],
    )
    add_HealthServicer_to_server(HealthServicer(), server)
    try:
        port = server.add_insecure_port(listen)
    except RuntimeError:
        raise InputError(f"cannot listen on {listen}: it is in use, or not HOST:PORT") from None
    server.start()
    return server, f"{listen.rpartition(':')[0]}:{port}"


def _handler(method: Callable[[Any], Any], kind: Any) -> Any:
    def handle(request: Any, context: grpc.ServicerContext) -> bytes:
        try:
            return bytes(method(request).SerializeToString())
        except SentinelError as error:
            context.abort(grpc.StatusCode.PERMISSION_DENIED, str(error))
        except OSError as error:
            context.abort(grpc.StatusCode.UNAVAILABLE, f"its storage failed: {error.strerror}")

    return grpc.unary_unary_rpc_method_handler(handle, request_deserializer=kind.FromString)
