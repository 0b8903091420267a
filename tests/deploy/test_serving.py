"""`sentinel enclave serve`, as a supervisor and a monitoring system see it."""

import http.client
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from enclave.runtime.host_messages import Logged, Started
from sentinel_core.client.network.mail import Mail
from sentinel_core.client.network.transport import GrpcTransport
from sentinel_core.errors import RefusedError
from sentinel_core.limits import LIMITS
from sentinel_core.v1 import enclave_pb2 as wire
from sentinel_core.verify.policy import inspection_beside
from sentinel_host.log import EnclaveLog
from sentinel_host.metrics import Metrics
from sentinel_host.serving import serving
from tests.support.streams import Held, greeted, until, until_closed


def scrape(address):
    connection = http.client.HTTPConnection(address)
    connection.request("GET", "/metrics")
    text = connection.getresponse().read().decode()
    samples = [each for family in text_string_to_metric_families(text) for each in family.samples]
    return text, {(each.name, *sorted(each.labels.values())): each.value for each in samples}


def test_serve_counts_logs_and_finishes_its_audit_on_sigterm(calibrated):
    world = calibrated
    command = [sys.executable, "-m", "sentinel_cli", "enclave", "serve", "--json", "--grace=60"]
    command += [*world.folder.glob("*/*.card"), "--state", world.state]
    command += ["--listen=127.0.0.1:0", "--metrics=127.0.0.1:0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as served:
        try:
            started = json.loads(served.stdout.readline())
            transport = GrpcTransport(started["address"])
            world.connect(transport)
            answer = world.provider.submit(world.challenge())
            with greeted(transport) as stranger:
                stranger.send([wire.ExchangeRequest(opening=b"junk")])
                with pytest.raises(RefusedError):
                    stranger.receive("ready")

            expected = {
                ("sentinel_streams_total", "done", "exchange", "tenant"): 1,
                ("sentinel_streams_total", "exchange", "refused", "stranger"): 1,
                ("sentinel_waiting_reports",): 1,
                ("sentinel_open_streams",): 1,
            }

            with Held(world, transport, world.challenge()) as held:
                until(lambda: expected.items() <= scrape(started["metrics"])[1].items())
                served.terminate()
                until_closed(transport, world.provider.policy)
                text, _ = scrape(started["metrics"])
                assert held.finish().verified.audit.verdict == "clean"
            log = [json.loads(line) for line in served.communicate(timeout=60)[1].splitlines()]
        finally:
            served.kill()

    assert served.returncode == 0
    request = answer.verified.request
    tenant_data = [
        request.id[:8],
        request.provider[:16],
        request.auditor[:16],
        "clean",
        "challenge",
    ]
    assert not [each for each in tenant_data if each in text]
    assert all(line["simulated"] and line["time"] for line in log)
    assert f"answered {request.name}" in [line["message"] for line in log if line["tenant"]]
    assert [line["level"] for line in log if not line["tenant"]] == ["warning"]


def test_a_party_is_admitted_without_a_restart_and_for_good(world, sentinel, monkeypatch):
    monkeypatch.setattr("sentinel_host.admitted.POLL_SECONDS", 0.02)
    provider, auditor = (world.folder / role / f"{role}.card" for role in ("provider", "auditor"))
    state, lines = world.folder / "appliance", []
    command = ["enclave", "admit", auditor, "--state", state]
    assert "no enclave has been served" in sentinel(*command)[1]["message"]

    def is_served(running):
        world.connect(running.process.started.address)
        mail = Mail(world.auditor.home, world.auditor.identity, world.auditor.policy, running.relay)
        try:
            mail.exchange(print)
            return not world.auditor.receive().rejected
        except RefusedError:
            return False

    with serving([provider], log=lines.append, state=state, listen="127.0.0.1:0") as running:
        assert not is_served(running)
        code, admitted = sentinel(*command)
        until(lambda: is_served(running))
    (state / "admitted" / "torn.card").write_text("{")
    with serving([provider], log=lines.append, state=state, listen="127.0.0.1:0") as running:
        assert (code, is_served(running)) == (0, True)
        Path(admitted["card"]).unlink()
        until(lambda: not is_served(running))
    assert sum("torn.card" in line for line in lines) == 1


def test_a_relay_port_in_use_stops_no_audit(world):
    cards, lines = list(world.folder.glob("*/*r.card")), []
    with socket.create_server(("127.0.0.1", 0)) as taken:
        options = {"listen": "127.0.0.1:0", "relay": f"127.0.0.1:{taken.getsockname()[1]}"}
        with serving(cards, log=lines.append, state=world.state, **options) as running:
            world.connect(running.process.started.address)
            assert (running.relay, world.calibrate().samples) == (None, 100)
    assert "there is no relay" in lines[0]


@pytest.mark.parametrize("role", ["enclave", "provider", "auditor"])
def test_each_systemd_unit_runs_a_command_that_exists(role, sentinel):
    unit = (Path(__file__).parents[2] / "deploy" / f"sentinel-{role}.service").read_text()
    started = unit.replace("\\\n", " ").partition("bin/sentinel ")[2].partition("$")[0]
    assert sentinel(*started.split(), "--help", as_json=False)[0] == 0


def test_a_series_exists_before_its_first_event(tmp_path):
    started = Started(address="", measurement="", simulated=True)
    with Metrics(tmp_path).serving("127.0.0.1:0", started, os.getpid()) as address:
        _, samples = scrape(address)
    assert samples["sentinel_streams_total", "busy", "exchange", "tenant"] == 0
    assert samples["sentinel_streams_total", "collect", "refused", "stranger"] == 0
    assert samples["sentinel_received_bytes_total", "stranger"] == 0


@pytest.mark.parametrize(
    ("address", "host"),
    [("enclave.example", "enclave.example"), ("10.0.0.1:443", "10.0.0.1"), ("[::1]", "[::1]")],
)
def test_the_inspection_enclave_is_on_the_same_host_with_or_without_a_port(address, host):
    assert inspection_beside(address) == f"{host}:50052"


def test_the_pods_join_a_group_for_the_sgx_device():
    text = (Path(__file__).parents[2] / "deploy/kubernetes/enclave/replicas.yaml").read_text()
    (replicas,) = (each for each in yaml.safe_load_all(text) if each["kind"] == "StatefulSet")
    assert replicas["spec"]["template"]["spec"]["securityContext"]["supplementalGroups"]


def test_strangers_cannot_fill_the_log_or_crowd_out_a_tenants_line(monkeypatch):
    lines = []
    log = EnclaveLog(lines.append, simulated=False, structured=False)
    refused = Logged(level="warning", message="refused", tenant=False)
    for _ in range(10_000):
        log.from_enclave(refused)
    log.from_enclave(Logged(level="info", message="answered", tenant=True))
    log.from_runtime("Segmentation fault")
    assert len(lines) == LIMITS.stranger_lines_per_hour + 3
    assert "left out" in lines[-3]

    later = time.monotonic() + 3601
    monkeypatch.setattr("time.monotonic", lambda: later)
    log.from_enclave(refused)
    assert lines[-1] == "enclave: warning: refused"
