"""Enclave processes behind stock HAProxy, with the configuration that ships."""

import os
import queue
import shutil
import signal
import time
from contextlib import ExitStack
from unittest.mock import patch

import pytest
from msgspec.structs import replace

import enclave
from auditor_client import Auditor
from enclave.runtime.host_messages import Authenticated
from enclave.server import start_server
from provider_client import Provider
from provider_client.requests.protocol import check_enclave
from provider_client.requests.selection import LogSelection
from sentinel_core.client.network.mail import Mail
from sentinel_core.client.network.transport import GrpcTransport, transport_for
from sentinel_core.documents.exchange.handshake import Claim
from sentinel_core.documents.signing import sign
from sentinel_core.errors import RefusedError, TransportError
from sentinel_core.limits import MIB
from sentinel_core.v1 import enclave_pb2 as wire
from sentinel_core.verify.policy import Policy, Tls
from sentinel_host.process import EnclaveProcess
from sentinel_host.relay import serve_relay
from tests.support.logs import make_logs
from tests.support.proxy import HAPROXY, Authority, haproxy
from tests.support.streams import Held, greeted, until_closed

pytestmark = pytest.mark.skipif(not HAPROXY, reason="needs haproxy")
TLS = {"ca": "ca.pem", "certificate": "client.pem", "key": "client.pem"}


class Appliance:
    def __init__(self, world, stack):
        self._world, self._stack = world, stack
        self.replicas, self.serving = {}, queue.SimpleQueue()
        addresses = [self.start(name).address for name in "ab"]
        self.authority = authority = Authority("operator")
        self.address, inspection, _ = stack.enter_context(
            haproxy(world.folder / "proxy", authority, *addresses)
        )
        for role, other in [("provider", world.cards[1:]), ("auditor", world.cards[:1])]:
            home = world.folder / role
            (home / "ca.pem").write_bytes(authority.certificate)
            (home / "client.pem").write_bytes(authority.issue(role))
            where = {"enclave": self.address, "inspection_enclave": inspection, "tls": TLS}
            Policy.create(home, other, simulated=True, overwrite=True, **where)
        world.provider = Provider(world.provider.home)
        world.auditor = Auditor(world.auditor.home)
        self.transport = transport_for(world.provider.policy, world.provider.home)

    def start(self, name):
        def observe(event):
            if event == Authenticated(call="exchange"):
                self.serving.put(name)

        before = self.replicas.get(name)
        process = EnclaveProcess(
            state=self._world.folder / name,
            listen=before.started.address if before else "127.0.0.1:0",
            admitted=self._world.cards,
            log=print,
            observe=observe,
            grace_seconds=60,
        )
        self.replicas[name] = self._stack.enter_context(process)
        return process.started

    def kill(self, name):
        os.kill(self.replicas[name].pid, signal.SIGKILL)
        self.replicas[name].wait()


@pytest.fixture
def appliance(world):
    with ExitStack() as stack:
        yield Appliance(world, stack)


def test_a_replica_killed_in_mid_audit_costs_no_report(
    world, appliance, sentinel, monkeypatch, tmp_path
):
    world.calibrate()
    appliance.serving.get(timeout=30)
    for replica in appliance.transport.replicas().values():
        Provider(world.provider.home, enclave=replica).submit(world.challenge())
    assert [appliance.serving.get(timeout=30) for _ in range(2)] == ["a", "b"]

    with Held(world, appliance.transport, world.challenge()) as held:
        appliance.kill(victim := appliance.serving.get(timeout=30))
        assert held.finish().verified.audit.verdict == "clean"
    assert appliance.serving.get(timeout=30) != victim

    code, shown = sentinel("auditor", "receive", "--home", world.auditor.home)
    assert (code, len(shown["reports"])) == (4, 2)
    (unreachable,) = shown["unreachable"]
    assert unreachable.startswith(f"replica {victim} ")

    upgrade = shutil.copytree(enclave.__path__[0], tmp_path / "upgrade" / "enclave")
    (upgrade / "news.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(upgrade.parent))
    before = appliance.replicas[victim].started
    assert appliance.start(victim).measurement != before.measurement
    received = world.auditor.receive()
    assert (len(received.reports), received.unreachable) == (1, [])
    assert [each.state for each in world.auditor.status()] == ["calibrated", *["clean"] * 3]


def test_a_replica_that_stops_finishes_its_audit_and_takes_no_other(world, appliance):
    logs = make_logs(400, 1)
    world.serve(logs)
    options = {"traffic": True, "samples": len(logs), "detector": "tnc"}
    # A refusal of the first sample, which has to get past the rest of the upload.
    with (
        patch.object(LogSelection, "sample_salt", lambda *_: b""),
        pytest.raises(RefusedError, match="no salt"),
    ):
        world.provider.submit(world.auditor.request_calibration(world.offer, **options).path)
    world.calibrate()
    for _ in range(2):
        appliance.serving.get(timeout=30)

    with Held(world, appliance.transport, world.challenge()) as held:
        name = appliance.serving.get(timeout=30)
        stopping = appliance.transport.replicas()[name]
        appliance.replicas[name].begin_stop()
        until_closed(stopping, world.provider.policy)
        world.provider.submit(world.challenge())
        assert appliance.serving.get(timeout=30) != name
        assert held.finish().verified.audit.verdict == "clean"
    assert appliance.replicas[name].wait() == 0
    assert appliance.serving.empty()


def test_an_upload_through_the_proxy_outlasts_a_long_pause_of_the_enclave(tmp_path):
    class Building:
        def exchange(self, frames, *_):
            next(frames)
            yield wire.ExchangeResponse(ready=wire.Ready())
            # gRPC's own patience with a full connection is 20 s.
            time.sleep(23)
            yield wire.ExchangeResponse(outcome=bytes(sum(1 for _ in frames)))

    server, address = start_server(Building(), "127.0.0.1:0")
    authority = Authority("operator")
    (tmp_path / "ca.pem").write_bytes(authority.certificate)
    (tmp_path / "client.pem").write_bytes(authority.issue("provider"))
    with ExitStack() as stack:
        stack.callback(server.stop, 0)
        _, entrance, _ = stack.enter_context(haproxy(tmp_path, authority, address, address))
        chunks = (wire.ExchangeRequest(chunk=bytes(MIB)) for _ in range(65))
        *_, last = GrpcTransport(entrance, Tls(**TLS), tmp_path).exchange(chunks)
    assert len(last.outcome) == 64


def test_a_reader_gets_its_letters_from_every_replicas_relay(world, tmp_path):
    authority, keys = Authority("operator"), [card.key for card in world.cards]
    parties = (world.provider, world.auditor)
    with ExitStack() as stack:
        relays = [serve_relay(tmp_path / name, "127.0.0.1:0", lambda: keys) for name in "ab"]
        for server, _ in relays:
            stack.callback(server.stop, 0)
        addresses = [address for _, address in relays]
        *_, entrance = stack.enter_context(haproxy(tmp_path / "proxy", authority, *addresses))
        for nonce, address in zip((b"a", b"b"), addresses, strict=True):
            home, identity = world.provider.home, world.provider.identity
            document = sign(Claim(nonce=nonce), identity.signing_key)
            assert Mail(home, identity, parties[0].policy, address).send(keys[1], "offer", document)
        reader, letters = parties[1], []
        (reader.home / "ca.pem").write_bytes(authority.certificate)
        (reader.home / "client.pem").write_bytes(authority.issue("auditor"))
        policy = replace(reader.policy, tls=Tls(**TLS))
        Mail(reader.home, reader.identity, policy, entrance).exchange(letters.append)
    assert len(set(letters)) == 2


def test_the_proxy_admits_only_its_clients_and_none_to_every_place(world, appliance):
    home, policy = world.provider.home, world.provider.policy
    assert list(transport_for(policy, home, inspection=True).replicas()) == ["a", "b"]

    (home / "other.pem").write_bytes(Authority("other").issue("provider"))
    foreign = {"certificate": "other.pem", "key": "other.pem"}
    for tls in [None, Tls(ca="ca.pem"), Tls(**TLS | foreign), Tls(**TLS | {"ca": "other.pem"})]:
        with pytest.raises(TransportError, match=r"\[tls\]"):
            check_enclave(GrpcTransport(appliance.address, tls, home), policy)

    with ExitStack() as streams:
        for _ in range(6):
            streams.enter_context(greeted(appliance.transport))
        with pytest.raises(TransportError, match="one certificate"):
            greeted(appliance.transport)
        assert world.auditor.receive().unreachable == []

    # Nobody would ever ask such a replica for its reports.
    addresses = [each.started.address for each in appliance.replicas.values()]
    with haproxy(home, appliance.authority, *addresses, SENTINEL_REPLICAS="a") as (address, *_):
        check_enclave(GrpcTransport(address, policy.tls, home, "a"), policy)
        with pytest.raises(TransportError, match="not in the proxy's list"):
            check_enclave(GrpcTransport(address, policy.tls, home, "b"), policy)
