"""SGX evidence against a policy, through the real verifier."""

import json
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from sentinel_core.documents.exchange.evidence import SgxEvidence, SimulatedEvidence, report_data
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.verify.evidence import verify_evidence
from sentinel_core.verify.policy import Party, Policy, SgxRules, SimulatedRules
from sentinel_core.verify.quotes import verify_quote
from tests.support.sgx_quotes import ADVISORY, DEBUG, MEASUREMENT, MODE_32_BIT, PLATFORM, Vendor

KEY, OTHER = "ab" * 32, "cd" * 32
SAMPLES = Path(__file__).parents[3] / "shared" / "data" / "quotes"
JULY_2025 = 1751328000


def policy_of(**evidence_rules):
    parties = (Party("somebody", KEY),)
    return Policy(
        format="sentinel-policy/1",
        role="auditor",
        auditors=parties,
        providers=parties,
        **evidence_rules,
    )


def evidence_of(vendor, *, key=KEY, quote=None, collateral=None):
    return SgxEvidence(
        enclave_key=KEY,
        quote=vendor.quote(report_data(key), **quote or {}),
        collateral=vendor.collateral(**collateral or {}),
    )


def check(evidence, at=None, measurements=(MEASUREMENT,), **rules):
    policy = policy_of(sgx=SgxRules(measurements=measurements, **rules))
    return verify_evidence(evidence, policy, at or datetime.now(UTC))


def test_good_evidence_vouches_for_its_key(vendor):
    found = check(evidence_of(vendor), measurements=(OTHER, MEASUREMENT), platforms=(PLATFORM,))
    assert (found.enclave_key, found.measurement, found.simulated) == (KEY, MEASUREMENT, False)
    assert (found.tcb_status, found.advisories, found.platform) == ("UpToDate", (), PLATFORM)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"quote": {"flags": DEBUG}}, "Debug mode"),
        ({"quote": {"flags": MODE_32_BIT}}, "64-bit mode"),
        ({"quote": {"measurement": OTHER}}, f"measurement {OTHER} is not in the policy"),
        ({"key": OTHER}, "report data does not vouch"),
        ({"collateral": {"status": "Revoked"}}, "Revoked"),
        ({"collateral": {"revoke_platform": True}}, "Revoked"),
        ({"collateral": {"status": "OutOfDate"}}, f"is OutOfDate .advisories: {ADVISORY}"),
        ({"collateral": {"status": "SWHardeningNeeded"}}, "accepts only UpToDate"),
        ({"collateral": {"age": timedelta(days=31)}}, "(?i)expired"),
        ({"collateral": {"age": timedelta(days=-1)}}, "in the future"),
    ],
)
def test_faulty_evidence_is_refused_with_its_cause(vendor, fault, cause):
    with pytest.raises(VerificationError, match=cause):
        check(evidence_of(vendor, **fault))


def test_no_root_but_intels_is_accepted():
    with pytest.raises(VerificationError, match=r"UnknownIssuer|UnknownRevocationStatus|Signature"):
        check(evidence_of(Vendor()))


def test_genuine_collateral_does_not_cover_a_quote_under_a_foreign_root(vendor):
    quote = Vendor().quote(report_data(KEY))
    with pytest.raises(VerificationError, match="certificate chain"):
        check(SgxEvidence(enclave_key=KEY, quote=quote, collateral=vendor.collateral()))


def test_an_allowed_status_still_shows_its_advisories(vendor):
    evidence = evidence_of(vendor, collateral={"status": "OutOfDate"})
    found = check(evidence, tcb_statuses=("UpToDate", "OutOfDate"))
    assert (found.tcb_status, found.advisories) == ("OutOfDate", (ADVISORY,))


def test_a_pinned_platform_excludes_all_others(vendor):
    with pytest.raises(VerificationError, match=f"platform {PLATFORM} is not in the policy"):
        check(evidence_of(vendor), platforms=("00" * 16,))


def test_altered_or_cut_evidence_is_refused_and_never_crashes(vendor):
    good = evidence_of(vendor)
    signed_part = range(0, 432, 7)
    flipped = [
        good.quote[:i] + bytes([good.quote[i] ^ 1]) + good.quote[i + 1 :] for i in signed_part
    ]
    cut = [good.quote[:size] for size in range(0, len(good.quote), 97)]
    cases = [(quote, good.collateral) for quote in flipped + cut]
    cases += [(good.quote, {})]
    cases += [
        (good.quote, good.collateral | {name: ""})
        for name in good.collateral.keys() - {"pck_crl_issuer_chain"}
    ]
    for quote, collateral in cases:
        with pytest.raises(VerificationError, match="do not hold"):
            check(SgxEvidence(enclave_key=KEY, quote=quote, collateral=collateral))


def test_a_policy_takes_one_kind_of_evidence(vendor):
    with pytest.raises(VerificationError, match="accepts only SGX"):
        check(SimulatedEvidence(enclave_key=KEY, measurement=MEASUREMENT))
    with pytest.raises(VerificationError, match="accepts only simulation"):
        verify_evidence(
            evidence_of(vendor), policy_of(simulated=SimulatedRules()), datetime.now(UTC)
        )


@pytest.mark.parametrize(
    ("old", "new"),
    [('"UpToDate"', '"Revoked"'), ('"UpToDate",', ""), ("platforms = []", 'root = "mine.pem"')],
)
def test_no_policy_accepts_revocation_or_names_a_root(world, pin, old, new):
    pin(MEASUREMENT)
    path = world.policy_file("provider")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(InputError, match=r"not valid.*sgx"):
        Policy.load(path)


def test_policy_init_writes_the_rules_for_hardware(world, sentinel):
    command = ["policy", "init", world.folder / "auditor" / "auditor.card", "--overwrite"]
    command += ["--home", world.folder / "provider", "--tcb-status", "SWHardeningNeeded"]
    pins = ["--measurement", KEY, "--measurement", OTHER.upper(), "--platform", PLATFORM]
    assert sentinel(*command, *pins)[0] == 0
    assert Policy.load(world.policy_file("provider")).sgx == SgxRules(
        measurements=(KEY, OTHER),
        tcb_statuses=("UpToDate", "SWHardeningNeeded"),
        platforms=(PLATFORM,),
    )
    assert "no TCB status" in sentinel(*command, "--simulated")[1]["message"]


def sample(name):
    if not SAMPLES.is_dir():
        pytest.skip("the sample quotes from Intel hardware are absent")
    collateral = json.loads((SAMPLES / f"{name}_collateral.json").read_text())
    return (SAMPLES / name).read_bytes(), collateral


def test_a_quote_from_real_hardware_verifies_under_intels_root():
    quote, collateral = sample("sgx_quote")
    at = datetime.fromtimestamp(JULY_2025, UTC)
    found = verify_quote(quote, collateral, at)
    assert found.measurement == "33d8736db756ed4997e04ba358d27833188f1932ff7b1d156904d3f560452fbb"
    assert found.tcb_status == "ConfigurationAndSWHardeningNeeded"
    assert found.advisories == ("INTEL-SA-00289", "INTEL-SA-00615")
    assert found.report_data == b"Hello, world!".ljust(64, b"\0")
    evidence = SgxEvidence(enclave_key=KEY, quote=quote, collateral=collateral)
    with pytest.raises(VerificationError, match="report data does not vouch"):
        check(evidence, at, (found.measurement,), tcb_statuses=(found.tcb_status,))


@pytest.mark.parametrize(
    ("name", "time", "cause"),
    [
        ("sgx_quote", 1750330571 - 1, "in the future"),
        ("sgx_quote", 1752919277 + 2, "(?i)expired"),
        # Said only of a quote whose signatures hold.
        ("tdx_quote", JULY_2025, "of a TDX machine"),
        ("tdx_quote_outdated", 1772707803, "No matching TCB level"),
        *[(name, 1798761600, "(?i)expired") for name in ("tdx_quote", "tdx_quote_outdated")],
    ],
)
def test_real_quotes_are_refused_for_the_right_cause(name, time, cause):
    with pytest.raises(VerificationError, match=cause):
        verify_quote(*sample(name), datetime.fromtimestamp(time, UTC))


def test_a_build_is_accepted_for_its_own_enclave_only(vendor):
    evidence, now = evidence_of(vendor), datetime.now(UTC)
    for own, other in (("log", "inspection"), ("inspection", "log")):
        pins = {own: (MEASUREMENT,), other: (OTHER,)}
        rules = SgxRules(measurements=pins["log"], inspection_measurements=pins["inspection"])
        assert verify_evidence(evidence, policy_of(sgx=rules), now, own).measurement == MEASUREMENT
        with pytest.raises(VerificationError, match="inspection"):
            verify_evidence(evidence, policy_of(sgx=rules), now, other)
    with pytest.raises(ValueError, match="both enclaves"):
        policy_of(sgx=SgxRules(measurements=(KEY,), inspection_measurements=(KEY,)))


def test_the_inspection_enclave_gets_no_logs_and_signs_no_audit(world):
    world.describe()
    report = world.provider.submit(world.calibration()).path
    pinned = f'inspection_measurements = ["{world.wire.enclave.evidence.measurement}"]'
    request = world.auditor.receive() and world.challenge()
    for role in ("provider", "auditor"):
        world.edit_policy(role, "inspection_measurements = []", pinned)
    with pytest.raises(VerificationError, match="for the inspection enclave"):
        world.auditor.verify(report)
    world.wire.sent.clear()
    with pytest.raises(VerificationError, match="for the inspection enclave"):
        world.provider.submit(request)
    assert [frame.WhichOneof("step") for frame in world.wire.sent] == ["hello"]


def test_a_retired_build_verifies_old_reports_and_gets_no_new_logs(world, pin, sentinel):
    build = world.wire.enclave.evidence.measurement
    pin(build, simulated=True)
    world.describe()
    world.calibrate()
    (old,) = (world.folder / "auditor" / "reports").iterdir()
    answered, unanswered = world.challenge(), world.challenge(seed=5)
    late = world.provider.submit(answered).path
    for role in ("provider", "auditor"):
        path, home = world.policy_file(role), ["--home", world.folder / role]
        path.write_text(f"# A comment.\n{path.read_text()}")
        assert "not one that it lists" in sentinel("policy", "retire", OTHER, *home)[1]["message"]
        first, again = (sentinel("policy", "retire", build, *home) for _ in range(2))
        assert (first[0], first) == (0, again)
        assert path.read_text().startswith("# A comment.")
    world.connect(world.wire)

    assert world.auditor.verify(old).report.measurement == build
    # Only the auditor's own receipt can show that a report is older than the retirement.
    with pytest.raises(VerificationError, match="was retired"):
        world.auditor.verify(late)
    assert world.provider.submit(answered).path == late
    world.wire.sent.clear()
    with pytest.raises(VerificationError, match="was retired"):
        world.provider.submit(unanswered)
    assert [frame.WhichOneof("step") for frame in world.wire.sent] == ["hello"]
