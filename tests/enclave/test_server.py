import queue
import time
from contextlib import ExitStack

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from enclave.audit.handler import AuditHandler
from enclave.protocol import Enclave
from enclave.runtime.host_messages import Ended
from enclave.runtime.native import native_runtime
from enclave.server import start_server
from provider_client.requests.protocol import check_enclave, exchange
from sentinel_core.client.network.transport import GrpcTransport
from sentinel_core.documents.signing import Signed
from sentinel_core.errors import InputError, RefusedError, TransportError
from sentinel_core.limits import BUSY, KIB, MIB, Limits
from sentinel_core.v1 import enclave_pb2 as wire
from tests.support.logs import make_logs
from tests.support.streams import Held, greeted


@pytest.fixture
def events():
    return queue.SimpleQueue()


@pytest.fixture
def serve(world, events):
    with ExitStack() as servers:

        def start(work=AuditHandler, **limits):
            enclave = Enclave(native_runtime(world.state), [card.key for card in world.cards], work)
            server, address = start_server(
                enclave, "127.0.0.1:0", limits=Limits(**limits), observe=events.put
            )
            servers.callback(lambda: server.stop(0).wait())
            world.connect(address)
            return address

        yield start


def next_ending(events):
    while not isinstance(event := events.get(timeout=30), Ended):
        pass
    return event.ending, event.tenant


def send_nothing(world, transport, request):
    provider = world.provider
    exchange(transport, provider.policy, provider.identity, Signed.load(request), lambda _: [])


def test_a_refusal_in_mid_stream_reaches_the_provider_once(world, serve, events, monkeypatch):
    request = world.calibration(make_logs(400, 1))
    serve()
    monkeypatch.setattr("enclave.audit.intake.SALT_BYTES", 31)
    with pytest.raises(RefusedError, match="salt must be"):
        world.provider.submit(request)
    assert next_ending(events) == ("refused", True)
    assert events.empty()


def test_a_silent_stranger_is_cut_off(serve, events):
    transport = GrpcTransport(serve(handshake_seconds=1))
    with greeted(transport) as conversation, pytest.raises(TransportError):
        conversation.receive("ready")
    assert next_ending(events) == ("too_slow", False)


def test_a_tenant_that_trickles_is_cut_off(world, serve, events):
    address, request = serve(idle_seconds=0.5), world.calibration()

    class Trickling(GrpcTransport):
        def exchange(self, frames):
            def trickle():
                yield next(frames)
                yield next(frames)
                while events.qsize() < 2:
                    yield wire.ExchangeRequest(chunk=b"")
                    time.sleep(0.05)

            return super().exchange(trickle())

    with pytest.raises(TransportError):
        send_nothing(world, Trickling(address), request)
    assert next_ending(events) == ("too_slow", True)


def test_the_enclaves_own_time_is_not_held_against_the_client(calibrated, serve, events):
    class Slow(AuditHandler):
        def answer(self, reader):
            time.sleep(1.3)
            answered = super().answer(reader)
            time.sleep(1.3)
            return answered

    serve(Slow, idle_seconds=1)
    calibrated.provider.submit(calibrated.challenge())
    assert next_ending(events) == ("done", True)


def test_silent_strangers_make_way_for_a_tenant(calibrated, serve):
    address = serve(streams=2, handshake_seconds=3600, crowded_handshake_seconds=0.3)
    with greeted(GrpcTransport(address)), greeted(GrpcTransport(address)):
        answer = calibrated.provider.submit(calibrated.challenge())
    assert answer.verified.audit.verdict == "clean"


def test_a_full_enclave_says_so_and_still_answers_health_and_auditor(calibrated, serve):
    world, address = calibrated, serve(streams=1, waiting_streams=0)
    world.provider.submit(world.challenge())
    first, second = world.challenge(), world.challenge()
    with Held(world, GrpcTransport(address), first) as held:
        with pytest.raises(TransportError, match=BUSY):
            send_nothing(world, GrpcTransport(address), second)
        assert len(world.auditor.receive().reports) == 1
        with grpc.insecure_channel(address) as channel:
            health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        assert held.finish().verified.audit.verdict == "clean"


def test_a_stream_in_the_queue_gets_the_next_place(calibrated, serve, events):
    world, address = calibrated, serve(streams=1, waiting_streams=1)
    first, second = world.challenge(), world.challenge()
    with (
        Held(world, GrpcTransport(address), first) as held,
        Held(world, GrpcTransport(address), second, wait=False) as queued,
    ):
        for _ in range(2):
            events.get(timeout=30)
        assert not queued.sending.wait(0.2)
        assert held.finish().path != queued.finish().path


def test_a_message_past_the_limit_is_refused_and_not_retried(world, serve):
    address = serve(request_bytes=KIB)
    with greeted(GrpcTransport(address)) as conversation:
        conversation.send([wire.ExchangeRequest(opening=bytes(2 * MIB))])
        with pytest.raises(RefusedError, match="larger than max"):
            conversation.receive("ready")
    check_enclave(GrpcTransport(address), world.provider.policy)


def test_a_second_instance_cannot_share_the_port(world, serve):
    address = serve()
    with pytest.raises(InputError, match="in use"):
        start_server(world.wire.enclave, address)
