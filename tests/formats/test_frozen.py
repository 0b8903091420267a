"""What an earlier version stored must still open, whole. `freeze.py` wrote the examples."""

import json
import re
import shutil

import dcap_qvl
import numpy as np
import pytest

from auditor_client import present, verify
from enclave.audit.baseline import Baseline
from enclave.audit.scorer import scorers_of
from enclave.storage import SealedBaselines
from provider_client.repair.record import FILE_NAME, RepairRecord
from provider_client.requests.selection import LogSelection
from sentinel_core.client.inputs.trajectory_file import TrajectoryFile
from sentinel_core.documents.identity import Card
from sentinel_core.documents.request import Offer, open_request
from sentinel_core.documents.signing import Signed
from sentinel_core.documents.weights.scan import ReversedTrigger
from sentinel_core.encoding import decode
from sentinel_core.logs.log import Extent, log_digest
from sentinel_core.logs.prompt import main_text
from sentinel_core.verify.report import verify_bundle
from tests.formats.freeze import EXAMPLES, freeze
from tests.support.world import World

KINDS = {"calibrate", "challenge", "traffic", "confirm", "reaudit", "inspect"}
FROZEN = sorted(path.name for path in EXAMPLES.iterdir())


@pytest.fixture(scope="module", params=[*FROZEN, "today"])
def stored(request, tmp_path_factory):
    """`today` keeps the script that freezes examples working."""
    folder = tmp_path_factory.mktemp("stored")
    if request.param == "today":
        freeze(folder)
    else:
        # Without their times, by which a spool would expire them.
        examples = EXAMPLES / request.param
        shutil.copytree(examples, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    for key in folder.rglob("*.key"):
        key.chmod(0o600)
    world = World(folder)
    world.expected = json.loads((folder / "expected.json").read_text())
    world.parcels = world.auditor.receive()
    return world


def answers(stored):
    ledger, policy = stored.provider.ledger, stored.provider.policy
    found = [ledger.answer(digest) for digest in ledger.answered()]
    return [(verify_bundle(bundle, policy), flagged) for bundle, flagged, _ in found]


def answer_to(stored, kind):
    return next(each for each in answers(stored) if each[0].request.kind == kind)


def test_no_example_names_a_folder_of_the_machine_that_wrote_it():
    files = [path for path in EXAMPLES.rglob("*") if path.is_file()]
    assert len(files) > 40
    assert not [path for path in files if re.search(rb"/(tmp|home|root)/\w", path.read_bytes())]


def test_keys_cards_and_policies_still_name_the_same_parties(stored):
    for party in (stored.provider, stored.auditor):
        card = Card.load(party.home / f"{party.identity.role}.card")
        own = party.identity.card
        assert (card.role, card.name, card.key) == (own.role, own.name, own.key)
        for policy in (stored.provider.policy, stored.auditor.policy):
            assert policy.names(card.role) == {card.key: card.name}
    assert stored.provider.policy.consent.max_baselines == 1


def test_the_offer_and_the_requests_still_verify(stored):
    offer = Signed.load(stored.provider.home / "offer.json").verify(
        Offer, stored.auditor.policy.names("provider")
    )
    offered = stored.provider.ledger.offered_profiles(offer.model_digest)
    assert offered == {profile.digest for profile in offer.profiles}
    auditors = stored.provider.policy.names("auditor")
    paths = stored.auditor.home.glob("requests/*")
    names = {open_request(Signed.load(path), auditors).name for path in paths}
    assert names == stored.expected["states"].keys()


def test_reports_of_every_kind_still_verify_keep_their_digests_and_have_a_page(stored, tmp_path):
    for party in (stored.provider, stored.auditor):
        reports = {path: verify(path, party.policy) for path in party.home.glob("reports/*")}
        assert {each.report.kind for each in reports.values()} == KINDS
        # Ledgers and inspections name a result by this digest.
        assert all(each.report.result_digest[:8] in path.name for path, each in reports.items())
    for path, verified in reports.items():
        page = present(path, home=stored.auditor.home, out=tmp_path / "page.html").path
        assert verified.report.request_digest in page.read_text()


def test_a_report_from_hardware_still_verifies_as_of_its_receipt(stored, monkeypatch):
    folder = stored.folder / "sgx"
    root = (folder / "root.der").read_bytes()
    monkeypatch.setattr(
        dcap_qvl, "verify", lambda quote, by, at: dcap_qvl.verify_with_root_ca(quote, by, root, at)
    )
    verified = verify(folder / "report.json", folder / "auditor-policy.toml")
    assert (verified.report.simulated, verified.attestation.tcb_status) == (False, "UpToDate")


def test_the_outbox_s_parcel_and_the_auditor_s_ledger_still_open(stored):
    assert [each.report.kind for each in stored.parcels.reports.values()] == ["challenge"]
    assert {each.request: each.state for each in stored.auditor.status()} == stored.expected[
        "states"
    ]


def test_the_provider_s_ledger_still_opens_its_secrets(stored):
    ledger, (traffic, flagged) = stored.provider.ledger, answer_to(stored, "traffic")
    assert {each.request.name for each, _ in answers(stored)} == stored.expected["states"].keys()
    assert [each.text for each in flagged] == stored.expected["flagged"]
    assert flagged[0].commitment == traffic.audit.samples[flagged[0].position].commitment
    trigger = decode((stored.folder / "trigger.json").read_bytes(), ReversedTrigger, "it")
    assert trigger.arrays()[0].ravel().tolist() == stored.expected["shift"]
    assert ledger.trigger(traffic.report.model_digest) == trigger

    record = Signed.load(stored.provider.home / FILE_NAME).verify(
        RepairRecord, stored.auditor.policy.names("provider")
    )
    assert record.report_digest == traffic.bundle.report.digest
    assert ledger.repair_ending(record.request_digest).model_digest == record.model_digest
    assert ledger.model_location(record.model_digest).location == "./repairs/model"


def test_the_spool_and_the_trajectory_file_still_hold_the_same_logs(stored):
    spool, file = stored.provider.spool, TrajectoryFile(stored.folder / "traffic.safetensors")
    for path, log, prompt in zip(
        spool.traffic(), file.logs(), stored.expected["prompts"], strict=True
    ):
        with spool.open(path) as entry:
            spooled = entry.log(Extent(file.profile.calls, sample=True))
            assert main_text(entry.label.prompt) == prompt
        assert np.array_equal([spooled.prediction, spooled.sample], [log.prediction, log.sample])


@pytest.mark.parametrize("kind", ["challenge", "traffic"])
def test_the_sealed_baseline_still_judges_the_stored_logs_as_it_did(stored, kind):
    provider, (verified, _) = stored.provider, answer_to(stored, kind)
    (path,) = stored.state.glob("sealed/*/*")
    key = (stored.state / "sealed" / "simulated.key").read_bytes()
    baseline = SealedBaselines(path.parent, key).load(path.name)
    assert baseline == provider.ledger.recovery_copy(path.name)
    assert Baseline.from_bytes(baseline, path.name).header.held_out == 50

    (scorer,) = scorers_of(verified.request, {path.name: baseline})
    digest = verified.report.request_digest
    selection = LogSelection(verified.request, digest, provider.spool, provider.identity)
    for position, sample in enumerate(verified.audit.samples):
        _, log = selection.resend(position)
        assert log_digest(selection.sample_salt(position), log) == sample.log_digest
        assert scorer.score(scorer.detector.features(log)).flagged == (sample.status == "flagged")
