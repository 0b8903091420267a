import json
import os
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from enclave.server import start_server
from provider_client.requests.planning.assignment import Job
from provider_client.requests.runs.generation import generate_trials
from provider_client.spool.store import Entry
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.signing import Signed
from sentinel_core.errors import VerificationError
from sentinel_core.logs.log import extent_of
from sentinel_core.progress import silently
from sentinel_testbed import shipped
from tests.support.testbed import CALIBRATION, OTHERS, TestbedWorld


def statuses(report):
    return [(each.status, each.window) for each in report.audit.samples]


def test_two_processes_give_the_verdicts_of_one(tmp_path):
    one = TestbedWorld(tmp_path / "one")
    one.provider.describe(shipped.BACKDOORED_MODEL, encoder=None, num_inference_steps=4)
    issued = one.auditor.request_calibration(
        one.offer, CALIBRATION[:50], samples=50, detector="tnc", seed=1
    )
    one.provider.run(issued.path)
    one.auditor.receive()
    prompts = [*OTHERS[:6], *map(shipped.with_trigger, OTHERS[6:9])]
    request = one.auditor.request_challenge(one.offer, prompts, seed=2).path
    two = one.copy_to(tmp_path / "two")
    alone = one.provider.run(request).verified

    # Each process has a home of its own, as on two hosts.
    homes = [two.provider.home, shutil.copytree(two.provider.home, tmp_path / "other")]
    server, address = start_server(two.wire.enclave, "127.0.0.1:0")
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--no-python"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    script = 'homes=("$1" "$2"); SENTINEL_HOME=${homes[RANK]} exec "${@:3}"'
    command = [sys.executable, "-m", "sentinel_cli", "provider", "run", request, "--json"]
    try:
        ended = subprocess.run(
            [*launch, "bash", "-c", script, "-", *homes, *command, "--enclave", address],
            env=os.environ | {"OMP_NUM_THREADS": "1"},
            stdout=subprocess.PIPE,
            timeout=300,
        )
    finally:
        server.stop(0).wait()

    (printed,) = ended.stdout.splitlines()
    assert json.loads(printed)["verdict"] == alone.audit.verdict
    (together,) = two.auditor.receive().reports.values()
    assert statuses(together) == statuses(alone)
    assert {"clean", "flagged"} == {status for status, _ in statuses(alone)}
    assert not list(homes[1].glob(f"spool/*/{alone.report.request_digest}/*.log"))


def test_a_log_that_the_leader_cannot_authenticate_is_not_kept(world):
    request = world.calibration()
    (target,) = world.provider.open_request(request).targets
    spool, digest = world.provider.spool, Signed.load(request).digest
    own, other = (spool.request_path(digest, position) for position in (0, 1))
    with spool.open(own) as opened:
        entry = Entry(opened.label, opened.log(extent_of(target.detector, target.profile)))
    # A genuine log, handed in for another position.
    group = SimpleNamespace(
        share_out=lambda _: [[0], [1]], take_from=lambda _: (1).to_bytes(8) + own.read_bytes()
    )
    source = SimpleNamespace(model=lambda _: None, entries=lambda *_: [(0, entry)])
    jobs = [Job(target, ModelParts(world.model_digest), None, path) for path in (own, other)]
    own.unlink()
    other.unlink()
    with pytest.raises(VerificationError, match="altered"):
        generate_trials(jobs, spool, source, silently, group)
    assert (own.exists(), other.exists()) == (True, False)
