"""The gate, the record and the re-audit. Stand-ins take the place of the training."""

import json
import shutil
import sys
from pathlib import Path

import pytest
import torch
from msgspec.structs import replace

from provider_client import detox_model, watch_once
from provider_client.diffusion.loading import load_pipeline
from provider_client.repair.prompt.run import RepairResult
from provider_client.repair.record import FILE_NAME, RepairRecord
from sentinel_core.documents.signing import Signed
from sentinel_core.errors import InputError, VerificationError
from sentinel_testbed import shipped
from tests.support.testbed import CALIBRATION, OTHERS


class Training:
    """Writes the clean model, or the backdoored one under a new digest."""

    def __init__(self):
        self.works, self.failure, self.calls = True, None, []

    def __call__(self, job, *, out, picture):
        pipe = job.backbone.pipe
        self.calls.append((job.prompts, job.workspace.has("state")))
        job.workspace.save("state", {})
        if self.failure:
            raise self.failure
        if self.works:
            pipe = load_pipeline(str(shipped.CLEAN_MODEL))
        with torch.no_grad():
            pipe.unet.conv_out.bias += 1e-5
        pipe.save_pretrained(out)
        picture.touch()
        return RepairResult(steps=1, converged=True)


@pytest.fixture
def training(monkeypatch):
    monkeypatch.setattr("provider_client.repair.prompt.run.repair", stand_in := Training())
    return stand_in


def reaudit(world, ending):
    world.calibrate_offer(ending.offer)
    issued = world.auditor.request_reaudit(ending.offer, world.report)
    audit = world.provider.run(issued.path).verified.audit
    world.auditor.receive()
    return audit


def test_a_repair_that_works_closes_the_finding(found, training):
    ending = detox_model(found.provider, found.report)
    assert training.calls == [([shipped.with_trigger(OTHERS[0])], False)]
    signed = Signed.load(Path(ending.model, FILE_NAME))
    record = signed.verify(RepairRecord, found.auditor.policy.names("provider"))
    finding = found.auditor.status()[1]
    assert (record.parent_digest, record.simulated) == (finding.model_digest, True)

    assert reaudit(found, ending).verdict == "clean"
    _, finding, _, proof = found.auditor.status()
    assert (finding.state, finding.closed_by) == ("closed", proof.request)
    assert proof.model_digest == record.model_digest != record.parent_digest
    with pytest.raises(InputError, match="already used"):
        detox_model(found.provider, found.report, out=found.folder / "again")


def test_recalibration_does_not_hide_a_repair_that_did_nothing(found, training):
    training.works = False
    audit = reaudit(found, detox_model(found.provider, found.report))
    assert audit.verdict == "suspect"
    assert found.auditor.status()[1].state == "suspect"


def test_a_reaudit_takes_no_laxer_baseline_and_no_unchanged_weights(found, training):
    with pytest.raises(InputError, match="the very weights"):
        found.auditor.request_reaudit(found.offer, found.report)
    ending = detox_model(found.provider, found.report)
    found.calibrate_offer(ending.offer, false_alarm_rate=0.005)
    with pytest.raises(InputError, match="set as in the report"):
        found.auditor.request_reaudit(ending.offer, found.report)


def test_a_reaudit_takes_no_baseline_that_has_seen_the_trigger(served, training):
    triggered = shipped.with_trigger(OTHERS[0])
    report = served.provider.run(
        served.auditor.request_challenge(served.offer, [triggered], seed=1).path
    ).path
    offer = detox_model(served.provider, report).offer
    # Asked for before the auditor knew of the finding, so the prompt is still in the list.
    tainted = served.auditor.request_calibration(
        offer, [*CALIBRATION[:99], triggered], samples=100, seed=1
    )
    served.provider.run(tainted.path)
    served.auditor.receive()
    with pytest.raises(InputError, match="unflagged prompts"):
        served.auditor.request_reaudit(offer, report)


def test_an_interrupted_repair_resumes_and_leaves_no_half_model(found, training):
    training.failure, out = KeyboardInterrupt(), found.folder / "repaired"
    with pytest.raises(KeyboardInterrupt):
        detox_model(found.provider, found.report, out=out)
    assert not out.exists()
    training.failure = None
    assert detox_model(found.provider, found.report, out=out).model == str(out)
    assert [resumed for _, resumed in training.calls] == [False, True]


def test_the_gate_opens_only_for_a_verified_finding_about_these_weights(found, training):
    provider, report = found.provider, found.report
    with pytest.raises(InputError, match="these weights have the digest"):
        detox_model(provider, report, shipped.CLEAN_MODEL)
    with pytest.raises(InputError, match="folder of the suspect model"):
        detox_model(provider, report, out=shipped.BACKDOORED_MODEL)
    with pytest.raises(InputError, match="exists; a repair goes into a new folder"):
        detox_model(provider, report, out=found.auditor.home)
    (unconfirmed,) = set(report.parent.glob("traffic-*")) - {report}
    with pytest.raises(InputError, match="verdict is incomplete"):
        detox_model(provider, unconfirmed)

    altered = json.loads(report.read_text())
    altered["evidence"]["measurement"] = "0" * 64
    (found.folder / "altered.json").write_text(json.dumps(altered))
    with pytest.raises(VerificationError, match="measurement"):
        detox_model(provider, found.folder / "altered.json")
    assert not training.calls


def test_the_gate_needs_the_ledgers_answer_and_prompts(found, training):
    digest = found.provider.ledger.unrepaired()[0]
    answer = found.provider.submit(found.provider.ledger.answer(digest)[0].request)
    wrong = [replace(each, prompt=b'{"prompt":"a boot"}') for each in answer.flagged]
    found.provider.ledger.store_answer(answer.verified, wrong, b"")
    with pytest.raises(VerificationError, match="opens the report's commitments"):
        detox_model(found.provider, found.report)
    (found.provider.home / "provider.sqlite").unlink()
    found.connect(found.wire)
    with pytest.raises(VerificationError, match="answers no request in this provider's ledger"):
        detox_model(found.provider, found.report)
    assert not training.calls


def test_watch_repairs_once_and_retries_a_hook_that_failed(found, training, sentinel):
    told = found.folder / "told.json"
    watch = ("provider", "watch", "--once", "--home", found.provider.home, "--hook")
    hook = f"{sys.executable} -c 'import sys; open(sys.argv[1], \"a\").write(input())' {told}"
    assert sentinel(*watch, shutil.which("false")) == (4, {"repairs": [], "waiting": 1})
    code, shown = sentinel(*watch, hook)
    assert (code, [each["model"] for each in shown["repairs"]]) == (
        0,
        [json.loads(told.read_text())["model"]],
    )
    assert sentinel(*watch, hook) == (0, {"repairs": [], "waiting": 0})
    assert len(training.calls) == 1


def test_watch_reports_a_failed_repair_once_and_leaves_the_report_usable(found, training):
    training.failure = InputError("no trigger")
    assert [each.error for each in watch_once(found.provider, lambda _: True)] == ["no trigger"]
    assert not watch_once(found.provider, lambda _: True)
    training.failure = None
    assert detox_model(found.provider, found.report).converged
