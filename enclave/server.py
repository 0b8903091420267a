"""The gRPC shell around the enclave. Each stream goes through these steps:

1. It waits for a stranger's place, and has a short time to prove an admitted key.
2. It waits for a tenant's place. The enclave's first reply is held back until then, so the client
   sends no data while it waits.
3. Frames pass both ways, until the client is done, too slow or past the time limit.
4. The host is told how it ended.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckResponse

from enclave.admission import BusyError, Client, StreamQueues, current_client
from enclave.protocol import Enclave
from enclave.runtime.host_messages import Authenticated, Call, Ended, Ending, serving_tenant
from sentinel_core.crypto.cipher import parse
from sentinel_core.errors import InputError, TransportError
from sentinel_core.limits import BUSY, LIMITS, MIB, Limits
from sentinel_core.v1 import enclave_pb2 as wire

Observer = Callable[[Authenticated | Ended], None]

# The enclave sends these only to a party that has proved an admitted key.
_FOR_TENANTS = ("ready", "parcel", "end")
_LAST_STEPS: dict[str, Ending] = {"outcome": "done", "refusal": "refused"}
# For health checks, and for telling a client that there is no queue.
_SPARE_THREADS = 8
_WATCH_SECONDS = 0.1


class _Shell:
    def __init__(
        self, enclave: Enclave, limits: Limits, observe: Observer, exchanges: int, time_limit: float
    ) -> None:
        self._enclave, self._limits, self._observe = enclave, limits, observe
        self._time_limit = time_limit
        self.queues = StreamQueues(limits, exchanges)

    def serve(self, call: Call, frames: Iterator[bytes], context: Any) -> Iterator[bytes]:
        client, began = Client(self._limits, context.cancel), time.monotonic()
        ending: Ending = "broken"

        def on_disconnect() -> None:
            client.gone = True
            for queue in self.queues.all:
                queue.wake()

        if not context.add_callback(on_disconnect):
            return
        try:
            self.queues.strangers.enter(client)
            with closing(self._replies(call, frames, client)) as replies:
                for reply in replies:
                    # Settled first, since a client may hang up the moment that it has its answer.
                    ending = _LAST_STEPS.get(reply.WhichOneof("step"), "broken")
                    data = reply.SerializeToString()
                    client.start_waiting(len(data))
                    yield data
                    client.stop_waiting()
            if ending == "broken" and not client.gone:
                ending = "done"
            _await_end(frames, client)
        except BusyError:
            ending = "busy"
            context.abort(grpc.StatusCode.UNAVAILABLE, BUSY)
        finally:
            for queue in self.queues.all:
                queue.leave(client)
            serving_tenant.set(False)
            current_client.set(None)
            self._observe(
                Ended(
                    call=call,
                    ending="too_slow" if client.too_slow else ending,
                    tenant=client.authenticated,
                    seconds=round(time.monotonic() - began, 3),
                    received_bytes=client.bytes,
                )
            )

    def _replies(
        self, call: Call, frames: Iterator[bytes], client: Client
    ) -> Generator[Any, None, None]:
        """Holds back the first reply for a tenant until there is a place for it."""
        replies: Generator[Any, None, None]
        if call == "exchange":
            queue = self.queues.exchanges
            received = _received(frames, client, wire.StrangersRequest, wire.ExchangeRequest)
            replies = self._enclave.exchange(received)
        else:
            queue = self.queues.collections
            received = _received(frames, client, wire.CollectRequest, wire.CollectRequest)
            replies = self._enclave.collect(received)
        with closing(replies):
            for reply in replies:
                if not client.authenticated and reply.WhichOneof("step") in _FOR_TENANTS:
                    self.queues.strangers.leave(client)
                    client.authenticate()
                    serving_tenant.set(True)
                    self._observe(Authenticated(call=call))
                    queue.enter(client)
                    client.begin_turn(self._time_limit)
                    current_client.set(client)
                if client.gone:
                    return
                yield reply


def _received(
    frames: Iterator[bytes], client: Client, strangers_kind: Any, tenants_kind: Any
) -> Iterator[Any]:
    def next_frame() -> Any:
        client.require_turn()
        client.start_waiting()
        try:
            data = next(frames, None)
        except grpc.RpcError:
            client.gone = True
            raise TransportError("the connection broke") from None
        client.stop_waiting(len(data or b""))
        kind = tenants_kind if client.authenticated else strangers_kind
        return None if data is None else parse(kind, data)

    # Not a generator, which would hold on to each frame's bytes while the enclave works.
    return iter(next_frame, None)


def _await_end(frames: Iterator[bytes], client: Client) -> None:
    """HAProxy may lose the last reply of a stream that the server ends before the client does."""
    client.start_waiting()
    with suppress(grpc.RpcError):
        deque(frames, maxlen=0)


def _health(request: object, context: object) -> bytes:
    """Does not wait for its request, with which a silent stranger could hold a thread."""
    return HealthCheckResponse(status=HealthCheckResponse.SERVING).SerializeToString()


def start_server(
    enclave: Enclave,
    listen: str,
    *,
    limits: Limits = LIMITS,
    observe: Observer = lambda _: None,
    exchanges: int | None = None,
    time_limit_seconds: float | None = None,
) -> tuple[grpc.Server, str]:
    """Returns the running server and its address, in which port 0 has become a free port.

    `exchanges` is how many run at once, if not `limits.streams`.
    """
    shell = _Shell(
        enclave, limits, observe, exchanges or limits.streams, time_limit_seconds or math.inf
    )
    threads = len(shell.queues.all) * (limits.streams + limits.waiting_streams) + _SPARE_THREADS
    streaming = grpc.stream_stream_rpc_method_handler
    services: dict[str, dict[str, Any]] = {
        wire.DESCRIPTOR.services_by_name["EnclaveService"].full_name: {
            "Exchange": streaming(partial(shell.serve, "exchange")),
            "Collect": streaming(partial(shell.serve, "collect")),
        },
        "grpc.health.v1.Health": {"Check": grpc.stream_unary_rpc_method_handler(_health)},
    }
    server = grpc.server(
        ThreadPoolExecutor(threads),
        handlers=[grpc.method_handlers_generic_handler(*each) for each in services.items()],
        maximum_concurrent_rpcs=threads,
        options=[
            ("grpc.max_receive_message_length", limits.request_bytes + MIB),
            # gRPC would otherwise buffer tens of MiB for each stream that is ahead of the detector.
            ("grpc.http2.bdp_probe", 0),
            ("grpc.http2.lookahead_bytes", 4 * MIB),
            # By default a second instance would silently share the port.
            ("grpc.so_reuseport", 0),
            ("grpc.http2.min_ping_interval_without_data_ms", 10_000),
        ],
    )
    try:
        port = server.add_insecure_port(listen)
    except RuntimeError:
        raise InputError(f"cannot listen on {listen}: it is in use, or not HOST:PORT") from None
    server.start()

    def watch() -> None:
        # This wait gives True for as long as the server runs.
        while server.wait_for_termination(_WATCH_SECONDS):
            shell.queues.cut_off_slow_clients()

    threading.Thread(target=watch, daemon=True).start()
    return server, f"{listen.rpartition(':')[0]}:{port}"
