"""Real builds, under a real Gramine."""

import json
import shutil
import subprocess
import sys
import tomllib
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

from enclave.runtime.host_messages import HostSettings
from sentinel_core.encoding import encode
from sentinel_core.errors import InputError, SentinelError, VerificationError
from sentinel_core.limits import LIMITS
from sentinel_host.gramine.image import MANIFEST, NAME
from sentinel_host.process import prepare_image
from tests.support.logs import prompts_of

pytestmark = pytest.mark.skipif(
    not shutil.which("gramine-direct"), reason="Gramine is not on PATH: no gramine-direct"
)


@pytest.fixture(scope="module")
def direct(tmp_path_factory):
    return prepare_image("gramine-direct", tmp_path_factory.mktemp("direct"))


@pytest.fixture(scope="module")
def upgrade(tmp_path_factory):
    return prepare_image("gramine-direct", tmp_path_factory.mktemp("upgrade"), version=2)


@pytest.fixture(scope="module")
def signed(tmp_path_factory):
    return prepare_image("gramine-sgx", tmp_path_factory.mktemp("signed"))


def test_a_restart_keeps_the_baseline(world, running, pin, direct):
    pin(direct.measurement, simulated=True)
    with running(direct):
        world.calibrate()
    with running(direct):
        answer = world.provider.submit(world.challenge())
    assert answer.recovered == 0
    assert answer.verified.audit.verdict == "clean"
    assert answer.verified.report.simulated
    assert answer.verified.report.measurement == direct.measurement


def test_an_upgrade_loses_no_baseline_or_report(world, running, pin, direct, upgrade):
    pin(direct.measurement, simulated=True)
    with running(direct):
        world.calibrate()
        world.provider.submit(world.challenge())
    request = world.challenge()
    with running(upgrade), pytest.raises(VerificationError, match="is not in the policy"):
        world.provider.submit(request)

    pin(direct.measurement, upgrade.measurement, simulated=True)
    with running(upgrade):
        assert world.provider.submit(request).recovered == 1
        assert world.provider.submit(world.challenge()).recovered == 0
        assert len(world.auditor.receive().reports) == 3
        assert not world.auditor.receive().reports


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:100] + bytes(8) + data[108:], lambda data: b""],
    ids=["bits", "cut"],
)
def test_a_corrupt_sealed_file_is_no_first_start(world, running, state, direct, damage):
    with running(direct):
        baseline = world.calibrate().baseline
    sealed = state / "sealed" / direct.measurement / baseline
    sealed.write_bytes(damage(sealed.read_bytes()))
    with running(direct) as lines:
        assert world.provider.submit(world.challenge()).recovered == 1
    assert any("is corrupt" in line for line in lines)
    with running(direct):
        assert world.provider.submit(world.challenge()).recovered == 0


def test_a_corrupt_parcel_is_reported_and_blocks_no_other(world, running, state, direct):
    with running(direct):
        world.calibrate()
        for _ in range(2):
            world.provider.submit(world.challenge())
    next(state.rglob("*.parcel")).write_bytes(b"junk")
    with running(direct):
        received = world.auditor.receive()
    assert (len(received.reports), len(received.rejected)) == (1, 1)


def test_a_rebuild_elsewhere_and_unsigned_has_the_same_mrenclave(sentinel, signed, tmp_path):
    out = tmp_path / "another place" / "build"
    code, built = sentinel("enclave", "build", "--out", out)
    assert (code, built["measurement"], built["signed"]) == (0, signed.measurement, False)
    _, measured = sentinel("enclave", "measure", signed.folder)
    assert tomllib.loads(measured["policy"]) == {"sgx": {"measurements": [built["measurement"]]}}
    assert bytes.fromhex(built["measurement"]) in (signed.folder / f"{NAME}.sig").read_bytes()
    assert sentinel("enclave", "lint", out)[0] == 0


def test_the_root_holds_only_the_enclave(signed):
    python = signed.folder / "rootfs" / "python"
    names = {path.name for path in (python / "packages").iterdir()}
    names |= {name.split("/")[0] for name in zipfile.ZipFile(python / "modules.zip").namelist()}
    assert {"numpy", "grpc", "enclave", "sentinel_core"} <= names
    assert not names & {"torch", "typer", "dcap_qvl", "provider_client", "sentinel_cli", "test"}


def test_the_sgx_build_does_not_start_without_a_quote(signed):
    settings = encode(HostSettings(listen="127.0.0.1:0", state="", admitted=()))
    ended = subprocess.run(
        ["gramine-direct", NAME], cwd=signed.folder, input=settings, capture_output=True, timeout=60
    )
    assert ended.returncode == 1
    assert b"this build has no quote" in ended.stdout


def test_changed_code_neither_runs_nor_measures(running, sentinel, direct, tmp_path):
    copy = shutil.copytree(direct.folder, tmp_path / "copy")
    with zipfile.ZipFile(copy / "rootfs" / "python" / "modules.zip", "a") as archive:
        archive.writestr("extra.py", "")
    assert (copy / MANIFEST).read_bytes() == (direct.folder / MANIFEST).read_bytes()
    assert "has changed since the build" in sentinel("enclave", "measure", copy)[1]["message"]
    with pytest.raises(SentinelError, match="ended at once"), running(direct.load(copy)):
        pass


def test_two_enclaves_cannot_share_a_state_folder(running, direct):
    with running(direct), pytest.raises(InputError, match="another enclave"), running(direct):
        pass


def test_serve_answers_all_its_streams_at_once_and_ends_on_sigterm(world, state, direct):
    command = [sys.executable, "-m", "sentinel_cli", "enclave", "serve", "--json"]
    command += [*world.folder.glob("*/*.card"), "--state", state, "--listen", "127.0.0.1:0"]
    command += ["--runtime", "gramine-direct", "--build", direct.folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as serving:
        try:
            started = json.loads(serving.stdout.readline())
            world.connect(started["address"])
            world.calibrate()
            requests = [world.challenge(prompts=prompts_of(30, n)) for n in range(LIMITS.streams)]
            with ThreadPoolExecutor(LIMITS.streams) as pool:
                list(pool.map(world.provider.submit, requests))
            assert len(world.auditor.receive().reports) == LIMITS.streams
        finally:
            serving.terminate()
    assert (serving.returncode, started["measurement"]) == (0, direct.measurement)
