from contextlib import closing

import pytest

from enclave.server import start_server
from sentinel_core.errors import InputError, RefusedError, TransportError
from sentinel_core.limits import Limits
from sentinel_core.transport import Conversation, GrpcTransport
from sentinel_core.v1 import enclave_pb2 as wire
from tests.support.logs import make_logs


@pytest.fixture
def address(world):
    server, address = start_server(
        world.wire.enclave, "127.0.0.1:0", limits=Limits(handshake_seconds=2)
    )
    yield address
    server.stop(0).wait()


def test_a_refusal_in_mid_stream_reaches_the_provider_with_its_cause(world, address, monkeypatch):
    request = world.calibration(make_logs(400, 1))
    world.connect(address)
    monkeypatch.setattr("enclave.intake.SALT_BYTES", 31)
    with pytest.raises(RefusedError, match="salt must be"):
        world.provider.submit(request)


def test_a_silent_client_is_cut_off(address):
    with closing(Conversation(GrpcTransport(address).exchange)) as conversation:
        conversation.send([wire.ExchangeRequest(hello=bytes(32))])
        conversation.receive("greeting")
        with pytest.raises(TransportError):
            conversation.receive("ready")


def test_a_second_instance_cannot_share_the_port(world, address):
    with pytest.raises(InputError, match="in use"):
        start_server(world.wire.enclave, address)
