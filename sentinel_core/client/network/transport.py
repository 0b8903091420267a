"""The clients' end of a stream. Tests put the enclave's own generators in place of gRPC."""

import logging
import queue
import re
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar, cast, get_args

from sentinel_core.documents.exchange.handshake import NONCE_BYTES
from sentinel_core.errors import (
    InputError,
    RefusalCode,
    RefusedError,
    SentinelError,
    TransportError,
)
from sentinel_core.files import PathLike
from sentinel_core.limits import BUSY, LIMITS
from sentinel_core.v1 import enclave_pb2 as wire
from sentinel_core.verify.policy import Policy, Tls

Sent = TypeVar("Sent", wire.ExchangeRequest, wire.CollectRequest)
Received = TypeVar("Received", wire.ExchangeResponse, wire.CollectResponse)
T = TypeVar("T")
Replies = Generator[T, None, None]

logger = logging.getLogger("sentinel_core")
_QUICK_ATTEMPTS = 3
# While an enclave is too busy to read, HAProxy stops reading too, and pings queue behind the data.
# gRPC gives up on that after 20 s, which is less than it takes to build a large model.
_PATIENCE_WITH_PROXY_MS = 30 * 60 * 1000
_AGAIN = "Nothing is lost: run the same command again"
_FROM_PROXY = {
    410: "is not in the proxy's list of replicas",
    429: "is serving as many streams as the proxy allows one certificate",
    503: "is down behind its proxy",
}


class NetworkError(TransportError):
    """A failure of the network. `reached` says whether an enclave has answered at that address."""

    def __init__(self, cause: str, advice: str, *, reached: bool) -> None:
        super().__init__(f"{cause}. {advice}")
        self.cause, self.reached = cause, reached


class Transport(Protocol):
    """A way to an enclave: each of its two calls maps a stream of frames to a stream of replies."""

    def exchange(
        self, frames: Iterator[wire.ExchangeRequest]
    ) -> Replies[wire.ExchangeResponse]: ...

    def collect(self, frames: Iterator[wire.CollectRequest]) -> Replies[wire.CollectResponse]: ...


class GrpcTransport:
    """A transport over gRPC. TLS is only for a proxy, since the protocol encrypts end to end."""

    def __init__(
        self, address: str, tls: Tls | None = None, home: PathLike = ".", replica: str | None = None
    ) -> None:
        self._address, self._tls, self._home, self._replica = address, tls, home, replica
        self._metadata = [("sentinel-replica", replica)] if replica else []
        self._reached = False

    def exchange(self, frames: Iterator[wire.ExchangeRequest]) -> Replies[wire.ExchangeResponse]:
        return self._call("Exchange", frames)

    def collect(self, frames: Iterator[wire.CollectRequest]) -> Replies[wire.CollectResponse]:
        return self._call("Collect", frames)

    def replicas(self) -> dict[str, "GrpcTransport"]:
        """A transport to each replica that a proxy names. Empty if there is no proxy."""
        with self._stub() as stub:
            hello = wire.ExchangeRequest(hello=bytes(NONCE_BYTES))
            call = stub.Exchange(iter([hello]), timeout=LIMITS.handshake_seconds)
            self._reached = bool(list(call))
        return self._replicas_named_in(call)

    def ask_relay(self, method: str, request: bytes) -> tuple[bytes, dict[str, "GrpcTransport"]]:
        """One call to a relay: its reply, and the replicas that a proxy names."""
        with self._channel("relay") as channel:
            stub = channel.unary_unary(f"/sentinel_core.v1.RelayService/{method}")
            reply, call = stub.with_call(request, LIMITS.idle_seconds, self._metadata)
        return reply, self._replicas_named_in(call)

    def _replicas_named_in(self, call: Any) -> dict[str, "GrpcTransport"]:
        named = str(dict(call.initial_metadata() or ()).get("sentinel-replicas", ""))
        names = re.findall(r"[\w.-]+", named, re.ASCII)
        return {name: GrpcTransport(self._address, self._tls, self._home, name) for name in names}

    def _call(self, method: str, frames: Iterator[Any]) -> Replies[Any]:
        logger.debug("calling %s at %s", method, self._address)
        with self._stub() as stub:
            for reply in getattr(stub, method)(frames, metadata=self._metadata):
                self._reached = True
                yield reply

    @contextmanager
    def _stub(self) -> Iterator[Any]:
        from sentinel_core.v1.enclave_pb2_grpc import EnclaveServiceStub

        with self._channel("enclave") as channel:
            yield EnclaveServiceStub(channel)

    @contextmanager
    def _channel(self, service: str) -> Iterator[Any]:
        # Imported here so that offline commands start fast.
        import grpc

        from sentinel_core.client.network.tls import channel_credentials

        options = [
            ("grpc.max_receive_message_length", LIMITS.document_bytes),
            # Without pings, a client would wait for ever on an enclave that froze.
            ("grpc.keepalive_time_ms", 30_000),
            ("grpc.http2.max_pings_without_data", 0),
            # A retry must not inherit a failed connection, and its backoff, from another call.
            ("grpc.use_local_subchannel_pool", 1),
        ]
        if self._tls:
            options += [
                ("grpc.keepalive_timeout_ms", _PATIENCE_WITH_PROXY_MS),
                ("grpc.http2.ping_timeout_ms", _PATIENCE_WITH_PROXY_MS),
            ]
            credentials = channel_credentials(self._tls, Path(self._home))
            channel = grpc.secure_channel(self._address, credentials, options)
        else:
            channel = grpc.insecure_channel(self._address, options)
        with channel:
            try:
                yield channel
            except grpc.RpcError as error:
                raise self._explain(service, error.code().name, error.details() or "") from None

    def _explain(self, service: str, code: str, details: str) -> SentinelError:
        who = f"the {f'replica {self._replica}' if self._replica else service} at {self._address}"
        details = details[:300]
        if code == "UNIMPLEMENTED":
            return InputError(f"what answers at {self._address} is no {service} ({details})")
        if code in ("UNAUTHENTICATED", "PERMISSION_DENIED") or "larger than max" in details:
            return RefusedError(f"{who} refused: {details}")
        for status, cause in _FROM_PROXY.items():
            if f"header with status: {status}" in details:
                return NetworkError(f"{who} {cause}", _AGAIN, reached=True)
        if not self._reached and re.search("failed to connect|errors resolving", details):
            advice = (
                "Check the address, and that [tls] in the policy has the proxy's authority "
                "and a certificate that the proxy accepts"
                if self._tls
                else "Check that it runs there; behind a proxy, the policy needs [tls]"
            )
            return NetworkError(f"cannot reach {who} ({details})", advice, reached=False)
        return NetworkError(
            f"{who} is down, busy or cut the connection ({details})",
            _AGAIN,
            reached=self._reached or details == BUSY,
        )


def transport_for(
    policy: Policy,
    home: PathLike,
    override: str | Transport | None = None,
    *,
    inspection: bool = False,
) -> Transport:
    """The transport to either enclave. `override` replaces the policy's address."""
    target = override or (policy.inspection_address if inspection else policy.enclave)
    return GrpcTransport(target, policy.tls, home) if isinstance(target, str) else target


def retrying(operation: Callable[[], T], attempts: int = LIMITS.attempts) -> T:
    """Runs `operation` again after a fault of the connection, and never after a refusal.

    An address that has never answered is probably wrong, and gets only a few quick tries.
    """
    import tenacity

    reached = False

    def give_up(state: tenacity.RetryCallState) -> bool:
        nonlocal reached
        reached = reached or fault(state).reached
        return state.attempt_number >= (attempts if reached else min(attempts, _QUICK_ATTEMPTS))

    def fault(state: Any) -> NetworkError:
        return cast(NetworkError, state.outcome.exception())

    def warn(state: tenacity.RetryCallState) -> None:
        if reached:
            logger.warning("%s; trying again in %.1f s", fault(state).cause, state.upcoming_sleep)

    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(NetworkError),
        stop=give_up,
        wait=tenacity.wait_exponential(0.2, max=30) + tenacity.wait_random(0, 0.2),
        before_sleep=warn,
        reraise=True,
    )(operation)


class Conversation(Generic[Sent, Received]):
    """Takes turns on a bidirectional stream."""

    def __init__(self, call: Callable[[Iterator[Sent]], Replies[Received]]) -> None:
        self._turns: queue.SimpleQueue[Iterable[Sent] | None] = queue.SimpleQueue()
        self._failure: Exception | None = None
        self._replies: Replies[Received] = call(self._frames())

    def _frames(self) -> Iterator[Sent]:
        try:
            for turn in iter(self._turns.get, None):
                yield from turn
        except Exception as error:
            # gRPC reads frames on its own thread, and would reduce this to "unknown error".
            self._failure = error

    def send(self, frames: Iterable[Sent]) -> None:
        """Queues these frames. They are taken only as fast as the stream carries them."""
        self._turns.put(frames)

    def end_sending(self) -> None:
        """Ends this side's half of the stream, after what is queued."""
        self._turns.put(None)

    def receive(self, *expected: str) -> Received:
        """The next reply, which must be one of the expected steps. A refusal is raised."""
        try:
            reply = next(self._replies, None)
        finally:
            if self._failure:
                raise self._failure
        if reply is None:
            raise NetworkError("the enclave closed the stream early", _AGAIN, reached=True)
        step = reply.WhichOneof("step")
        logger.debug("the enclave sent: %s", step)
        if step == "refusal":
            code = next((c for c in get_args(RefusalCode) if c == reply.refusal_code), "other")
            raise RefusedError(
                f"the enclave refused: {reply.refusal[:1000]}",
                cast(RefusalCode, code),
                getattr(reply, "refusal_proof", b""),
            )
        if step not in expected:
            raise InputError(f"the enclave sent {step} in place of {' or '.join(expected)}")
        return reply

    def hang_up(self) -> None:
        """Ends the stream in good order, so that the other side sees no broken connection."""
        self.end_sending()
        next(self._replies, None)

    def close(self) -> None:
        """Ends the stream at once."""
        self.end_sending()
        self._replies.close()
