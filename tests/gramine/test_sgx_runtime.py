"""The enclave's SGX code and the host's, on a stand-in for the hardware."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import dcap_qvl
import msgspec
import pytest

from enclave.audit.handler import AuditHandler
from enclave.protocol import Enclave
from enclave.runtime.attestation_device import AttestationDevice
from enclave.runtime.gramine import sgx_runtime
from sentinel_core.documents import bundle
from sentinel_core.documents.exchange.evidence import report_data
from sentinel_core.errors import (
    DamagedFileError,
    InputError,
    SentinelError,
    TransportError,
    VerificationError,
)
from sentinel_core.verify.policy import Policy
from sentinel_core.verify.report import verify_bundle
from sentinel_host import process as host_process
from sentinel_host.gramine.collateral import collateral_source
from sentinel_host.gramine.image import SIGNATURE
from tests.support.proxy import Authority
from tests.support.sgx_host import install_sgx_build, pccs
from tests.support.sgx_quotes import ADVISORY, MEASUREMENT, PLATFORM

KEY, UPGRADE = "ab" * 32, "cd" * 32


@pytest.fixture
def image(tmp_path, device, monkeypatch):
    return install_sgx_build(tmp_path / "build", device, monkeypatch)


@pytest.fixture
def runtime(device, state):
    return lambda: sgx_runtime(AttestationDevice(device.folder), state)


@pytest.fixture
def start(world, runtime, vendor):
    """Puts a new SGX enclave on the in-memory wire."""

    def start(**collateral):
        enclave = Enclave(runtime(), [card.key for card in world.cards], AuditHandler)
        enclave.evidence = msgspec.structs.replace(
            enclave.evidence, collateral=vendor.collateral(**collateral)
        )
        world.wire.enclave = enclave
        world.connect(world.wire)

    return start


def test_an_audit_on_sgx_verifies_offline(world, running, pin, image, vendor, sentinel):
    pin(MEASUREMENT, tcb_statuses=["SWHardeningNeeded"], platforms=[PLATFORM])
    with (
        pccs(vendor.collateral(status="SWHardeningNeeded")) as url,
        running(image, collateral_source(None, url)) as lines,
    ):
        world.calibrate()
        verified = world.provider.submit(world.challenge()).verified
        (path,) = world.auditor.receive().reports
    assert f"SGX platform {PLATFORM}: SWHardeningNeeded; advisories: {ADVISORY}" in lines
    assert verified.attestation.advisories == (ADVISORY,)
    code, fields = sentinel("auditor", "verify", path, "--policy", world.policy_file("auditor"))
    assert (code, fields["simulated"], fields["measurement"]) == (0, False, MEASUREMENT)


def test_collateral_is_renewed_and_a_bad_renewal_is_dropped(
    world, running, pin, image, vendor, monkeypatch
):
    monkeypatch.setattr(host_process, "REFRESH_SECONDS", 0.05)
    pin(MEASUREMENT)
    ageing, renewed, expired = (vendor.collateral(age=timedelta(days)) for days in (29, 1, 31))
    answers = iter([ageing, renewed])
    with running(image, lambda quote: next(answers, expired)) as lines:
        deadline = time.monotonic() + 20
        while not any("not refreshed" in line for line in lines):
            assert time.monotonic() < deadline
            time.sleep(0.02)
        verified = world.provider.submit(world.calibration()).verified
    assert verified.bundle.evidence.collateral == renewed


def test_expired_collateral_stops_the_start_and_leaves_the_quote_to_fetch_new(
    running, image, vendor, state, sentinel, tmp_path
):
    expired = vendor.collateral(age=timedelta(days=31))
    with pytest.raises(VerificationError, match=r"(?i)expired"), running(image, lambda _: expired):
        pass
    file, fresh = tmp_path / "collateral.json", vendor.collateral()
    with pccs(fresh) as url:
        code, fields = sentinel(
            "enclave", "collateral", state / "quote", "--pccs", url, "--out", file
        )
    assert (code, fields["platform"]) == (0, PLATFORM)
    assert fresh.items() <= collateral_source(file, None)(b"").items()


def test_a_pccs_without_an_answer_is_named(vendor):
    with pccs(vendor.collateral()) as url, pytest.raises(TransportError, match=f"{url}.*404"):
        collateral_source(None, f"{url}/elsewhere")(vendor.quote(b""))


def test_a_self_signed_pccs_is_reached_under_its_own_certificate_only(vendor, sentinel, tmp_path):
    own, other, quote = tmp_path / "pccs.pem", tmp_path / "other.pem", tmp_path / "quote"
    own.write_bytes(Authority("pccs").as_server())
    other.write_bytes(Authority("pccs").certificate)
    quote.write_bytes(vendor.quote(b""))
    with pccs(vendor.collateral(), own) as url:

        def fetch(*options):
            out = ("--out", tmp_path / "collateral.json")
            return sentinel("enclave", "collateral", quote, "--pccs", url, *out, *options)[1]

        assert "--pccs-certificate" in fetch()["message"]
        assert "certificate verify failed" in fetch("--pccs-certificate", other)["message"]
        assert "no certificate" in fetch("--pccs-certificate", __file__)["message"]
        assert fetch("--pccs-certificate", own)["platform"] == PLATFORM


@pytest.mark.parametrize("url", ["", "pccs.example"])
def test_there_is_no_default_pccs(url):
    assert collateral_source(None, None) is None
    with pytest.raises(InputError, match="must be a URL"):
        collateral_source(None, url)


def test_an_old_report_verifies_as_of_its_receipt(world, pin, start, monkeypatch):
    pin(MEASUREMENT)
    start()
    world.provider.submit(world.calibration())
    (path,) = world.auditor.receive().reports
    received, policy = bundle.Bundle.load(path), Policy.load(world.policy_file("auditor"))

    class NextYear(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days=365)

    monkeypatch.setattr("sentinel_core.verify.report.datetime", NextYear)
    assert verify_bundle(received, policy).verified_as_of <= datetime.now(UTC)
    with pytest.raises(VerificationError, match=r"(?i)expired"):
        verify_bundle(msgspec.structs.replace(received, receipt=None), policy)


def test_a_platform_that_is_out_of_date_gets_no_log(world, pin, start):
    pin(MEASUREMENT)
    start(status="OutOfDate")
    with pytest.raises(VerificationError, match="OutOfDate"):
        world.provider.submit(world.calibration())
    assert [frame.WhichOneof("step") for frame in world.wire.sent] == ["hello"]


def test_only_an_upgrade_needs_the_providers_baseline(world, pin, start, device):
    pin(MEASUREMENT, UPGRADE)
    start()
    world.calibrate()
    start()
    assert world.provider.submit(world.challenge()).recovered == 0
    device.load_enclave(UPGRADE)
    start()
    answer = world.provider.submit(world.challenge())
    assert (answer.recovered, answer.verified.report.measurement) == (1, UPGRADE)
    assert len(world.auditor.receive().reports) == 2


def test_a_new_sealing_key_is_no_first_start(runtime, device, state):
    runtime().baselines.store(b"baseline")
    (name,) = [path.name for path in (state / "sealed" / MEASUREMENT).iterdir()]
    assert runtime().baselines.load(name) == b"baseline"
    (device.folder / "keys" / "_sgx_mrenclave").write_bytes(b"after microcode!")
    with pytest.raises(DamagedFileError, match="under another key"):
        runtime().baselines.load(name)


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("attestation_type", None, "has no quote"),
        ("attestation_type", b"none", "has no quote"),
        ("keys/_sgx_mrenclave", b"", "no key _sgx_mrenclave"),
    ],
)
def test_the_sgx_runtime_never_falls_back(runtime, device, file, content, cause):
    (device.folder / file).unlink()
    if content is not None:
        (device.folder / file).write_bytes(content)
    with pytest.raises(SentinelError, match=cause):
        runtime()


def test_a_host_that_gives_no_quote_is_named(tmp_path):
    with pytest.raises(SentinelError, match=r"gave no quote.*aesmd"):
        AttestationDevice(tmp_path).quote(report_data(KEY))


def test_a_quote_over_other_data_stops_the_start(running, image, device, vendor):
    device.make_quote = lambda data, measurement: vendor.quote(b"other")
    with (
        pytest.raises(InputError, match=r"cannot start.*other report data"),
        running(image, lambda _: vendor.collateral()),
    ):
        pass


def test_simultaneous_quotes_keep_their_own_report_data(runtime):
    keys = [f"{number:064x}" for number in range(32)]
    with ThreadPoolExecutor(8) as pool:
        quotes = [evidence.quote for evidence in pool.map(runtime().attest, keys)]
    assert [dcap_qvl.parse_quote(quote).report.report_data for quote in quotes] == [
        report_data(key) for key in keys
    ]


def test_serve_names_what_an_sgx_start_lacks(world, sentinel, image, state):
    def refusal(*options):
        card = world.folder / "auditor" / "auditor.card"
        code, fields = sentinel("enclave", "serve", card, "--state", state, *options)
        assert code == 1
        return fields["message"]

    sgx, source = ["--runtime", "gramine-sgx", "--build", image.folder], ["--collateral", "c.json"]
    assert "built for --runtime gramine-sgx, not native" in refusal("--build", image.folder)
    assert "holds no build" in refusal("--runtime", "gramine-sgx", "--build", state)
    assert "give --pccs or --collateral" in refusal(*sgx)
    assert "not both" in refusal(*sgx, *source, "--pccs", "http://127.0.0.1:1")
    assert "native is simulated" in refusal(*source)
    assert "give IP:PORT" in refusal(*sgx, *source, "--listen", "localhost:0")
    assert "state of the runtime gramine-sgx" in refusal()
    (image.folder / SIGNATURE).unlink()
    assert "is not signed" in refusal(*sgx, *source)
