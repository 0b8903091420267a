import base64
import json
import socket

import msgspec
import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from auditor_client import verify
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.identity import public_key
from sentinel_core.documents.signing import sign
from sentinel_core.errors import SentinelError, VerificationError
from sentinel_core.verify.report import verify_bundle
from tests.support.logs import make_logs
from tests.support.world import World

replace = msgspec.structs.replace


@pytest.fixture
def report(calibrated):
    calibrated.provider.submit(calibrated.challenge(make_logs(30, 2, spike_at=3)))
    (path,) = calibrated.auditor.receive().reports
    return path


def test_a_report_verifies_without_a_network_or_a_key(calibrated, report, monkeypatch):
    monkeypatch.delattr(socket, "socket")
    (calibrated.auditor.home / "auditor.key").unlink()
    for role in ("auditor", "provider"):
        verified = verify(report, calibrated.policy_file(role))
        assert (verified.audit.verdict, verified.report.simulated) == ("suspect", True)


@pytest.mark.parametrize(
    ("part", "old", "new"),
    [
        ("report", b'"suspect"', b'"clean"'),
        ("report", b'"simulated":true', b'"simulated":false'),
        ("request", b"challenge number 1", b"challenge number 9"),
        ("consent", b'"follows":null', b'"follows": null'),
        ("receipt", b'"time":"20', b'"time":"19'),
    ],
)
def test_an_altered_report_does_not_verify(calibrated, report, part, old, new):
    bundle = json.loads(report.read_text())
    payload = base64.b64decode(bundle[part]["payload"])
    assert old in payload
    bundle[part]["payload"] = base64.b64encode(payload.replace(old, new)).decode()
    report.write_text(json.dumps(bundle))
    with pytest.raises(VerificationError, match="altered"):
        verify(report, calibrated.policy_file("auditor"))


def test_no_change_of_one_character_goes_unnoticed(calibrated, report):
    text, policy = report.read_text(), calibrated.auditor.policy
    genuine = Bundle.parse(text, "")
    for position in range(0, len(text), 53):
        changed = text[:position] + chr(ord(text[position]) ^ 2) + text[position + 1 :]
        try:
            accepted = verify_bundle(Bundle.parse(changed, ""), policy).bundle
        except VerificationError:
            continue
        assert accepted == genuine  # base64 has spare bits


def test_a_verdict_signed_by_another_simulated_enclave_does_not_verify(calibrated, report):
    genuine, key = verify(report, calibrated.auditor.policy), Ed25519PrivateKey.generate()
    forged = replace(genuine.report, result=replace(genuine.audit, verdict="clean", reason=None))
    bundle = replace(
        genuine.bundle,
        report=sign(forged, key),
        evidence=replace(genuine.bundle.evidence, enclave_key=public_key(key)),
        receipt=None,
    )
    with pytest.raises(VerificationError, match="disagree about the enclave key"):
        verify_bundle(bundle, calibrated.auditor.policy)


@pytest.mark.parametrize("part", ["request", "consent"])
def test_parts_of_two_reports_do_not_combine(calibrated, report, part):
    other = calibrated.provider.submit(calibrated.challenge()).verified.bundle
    mixed = replace(Bundle.load(report), **{part: getattr(other, part)})
    with pytest.raises(VerificationError, match="disagree about the request"):
        verify_bundle(mixed, calibrated.auditor.policy)


def test_one_kind_of_document_cannot_pass_as_another(calibrated, report):
    bundle = Bundle.load(report)
    with pytest.raises(VerificationError, match="expected a urn:backdoor-sentinel:request"):
        verify_bundle(replace(bundle, request=bundle.receipt), calibrated.auditor.policy)


def test_a_report_of_other_parties_does_not_verify(report, tmp_path):
    with pytest.raises(VerificationError, match="not trusted"):
        verify(report, World(tmp_path / "elsewhere").policy_file("auditor"))


def test_a_hardware_policy_refuses_a_simulated_report(calibrated, report):
    calibrated.edit_policy(
        "auditor", "[simulated]\nmeasurements = []", f'[sgx]\nmeasurements = ["{"a" * 64}"]'
    )
    with pytest.raises(VerificationError, match="simulated"):
        verify(report, calibrated.policy_file("auditor"))
    with pytest.raises(SentinelError, match="no undisputed baseline"):
        calibrated.auditor.request_traffic(calibrated.offer)
