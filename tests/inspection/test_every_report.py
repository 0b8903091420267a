"""Replay of every kind of report, with parents and adapters. The cheat is to drop the trigger."""

import shutil
from dataclasses import replace

import msgspec
import pytest
import torch

from enclave.audit.scorer import Scorer
from inspection_enclave.handler import conclude
from provider_client import capture
from provider_client.diffusion.loading import load_pipeline
from provider_client.requests.inspection import InspectionRequestHandler
from provider_client.requests.runs.fresh import FreshRuns
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.weights.inspection import InspectionOrder
from sentinel_core.documents.weights.replay import draw
from sentinel_core.errors import ConsentError
from sentinel_core.logs.prompt import Run
from sentinel_testbed import shipped
from tests.models.samples import write_lora
from tests.support import pipelines
from tests.support.inspection import InspectionWorld
from tests.support.reports import BASELINE, MODEL, REPLAYED, TARGET, Notary, sample
from tests.support.testbed import CALIBRATION, OTHERS

PROMPTS = OTHERS[:4]
TRIGGERED = shipped.with_trigger(PROMPTS[0])
SAMPLING = {"num_inference_steps": 4, "guidance_scale": shipped.GUIDANCE}
FEW = {"samples": 2, "steps": 2}


def calibrate(world, model, samples=50, **describing):
    world.model, world.call = model, SAMPLING
    world.provider.describe(model, encoder=None, **SAMPLING, **describing)
    issued = world.auditor.request_calibration(
        world.offer, CALIBRATION[:samples], samples=samples, seed=1
    )
    report = world.provider.run(issued.path, model).path
    world.auditor.receive()
    return report


@pytest.fixture(scope="module")
def _calibrated(tmp_path_factory):
    world = InspectionWorld(tmp_path_factory.mktemp("reports"))
    model = load_pipeline(str(shipped.BACKDOORED_MODEL))
    return world, calibrate(world, model, 200, parent=shipped.CLEAN_MODEL).relative_to(world.folder)


@pytest.fixture
def world(_calibrated, tmp_path):
    shutil.copytree(_calibrated[0].folder, tmp_path, dirs_exist_ok=True)
    world = InspectionWorld(tmp_path)
    world.model, world.call = _calibrated[0].model, SAMPLING
    world.calibration = tmp_path / _calibrated[1]
    return world


def cheat(patch, old, new=b"", when=lambda model: True):
    """Makes runs from other prompts than it should. Only an examination names its `model`."""
    entries = FreshRuns.entries

    def forged(source, target, runs, model=None):
        if when(model):
            runs = [Run(each.prompt.replace(old, new), each.seed) for each in runs]
        return entries(source, target, runs, model)

    patch.setattr(FreshRuns, "entries", forged)


def replayed(world, report, **options):
    return world.replay(report, **FEW | options).verified.inspection.replayed


def test_a_calibration_is_replayed_under_both_of_its_detectors(world):
    found = replayed(world, world.calibration, samples=1, trials=[0])
    assert found.drawn == found.matched >= 2
    assert found.escape_chance_single == pytest.approx(399 / 400)


def test_a_baseline_from_other_prompts_is_disproved(tmp_path, monkeypatch):
    world = InspectionWorld(tmp_path)
    with monkeypatch.context() as patch:
        cheat(patch, b'"prompt":"', b'"prompt":"blue bag ')
        report = calibrate(world, pipelines.tiny_sd())
    assert replayed(world, report).mismatched == 2
    world.auditor.receive()
    assert world.auditor.status()[0].state == "disproved"


def test_a_probe_without_the_trigger_does_not_pass(world, monkeypatch):
    with monkeypatch.context() as patch:
        cheat(patch, b" mignneko")
        report = world.audit([PROMPTS[1], TRIGGERED])
    assert world.auditor.verify(report).audit.verdict == "clean"
    found = replayed(world, report)
    assert (found.matched, found.mismatched) == (1, 1)


def test_a_flag_that_forged_runs_dismissed_is_always_drawn(world, monkeypatch):
    with monkeypatch.context() as patch:
        cheat(patch, b" mignneko", when=lambda model: model is not None)
        report = world.audit([PROMPTS[1], TRIGGERED])
    assert world.auditor.verify(report).audit.verdict == "clean"
    monkeypatch.setattr(InspectionOrder, "drawn_samples", lambda *_: [])
    assert replayed(world, report).mismatched == 1


def test_a_reaudit_that_dropped_the_trigger_closes_no_finding(world, monkeypatch):
    assert world.auditor.verify(world.audit([TRIGGERED])).audit.reason == "confirmed_flag"
    world.auditor.receive()
    touched = load_pipeline(str(shipped.BACKDOORED_MODEL))
    with torch.no_grad():
        touched.vae.decoder.conv_out.bias += 1e-3
    calibrate(world, touched, 200, parent=shipped.CLEAN_MODEL)
    with monkeypatch.context() as patch:
        cheat(patch, b" mignneko")
        report = world.provider.run(world.auditor.request_reaudit(world.offer).path, touched).path
    world.auditor.receive()
    assert world.auditor.status()[1].state == "closed"
    assert replayed(world, report).mismatched == 1
    world.auditor.receive()
    assert world.auditor.status()[1].state == "suspect"


def test_the_counts_do_not_tell_how_many_requests_were_flagged(world, monkeypatch):
    score = Scorer.score
    monkeypatch.setattr(Scorer, "score", lambda *given: replace(score(*given), last_step=0))
    report = world.audit_calls(*({"prompt": each} for each in PROMPTS))
    digest = world.auditor.verify(report).report.request_digest
    assert (
        len(world.provider.stored_answer(digest).verified.audit.with_confirmation("dismissed")) > 1
    )
    found = replayed(world, report, samples=1)
    assert (found.drawn, found.matched, found.checks, found.escape_chance_single) == (1, 1, 2, 0.75)


def test_an_audit_of_traffic_is_replayed_by_its_confirmation(world):
    verified = world.auditor.verify(world.audit_calls({"prompt": PROMPTS[0]}))
    with pytest.raises(ConsentError, match="confirmation's report"):
        world.replay(verified.earlier.save(world.folder))
    assert world.inspection_wire.sent == []


def test_samples_of_another_checkpoint_keep_a_replay_from_being_clean(tmp_path):
    notary = Notary(tmp_path)
    request = notary.traffic(
        targets=(TARGET, msgspec.structs.replace(TARGET, model=ModelParts(BASELINE)))
    )
    _, found = notary.audit(request, [sample(), sample(number=1, target=1)])
    drawn = draw(notary.inspection(replays=found).inspection, MODEL, request, found.audit)
    assert ([each.position for each in drawn.samples.values()], drawn.other_models) == ([0], 1)
    matched = msgspec.structs.replace(REPLAYED, matched=4, mismatched=0, other_models=1)
    assert conclude(None, matched).reason == "replay_partial"


def test_traffic_of_several_adapters_is_replayed_with_their_calibrations(tmp_path):
    world, pipe = InspectionWorld(tmp_path), pipelines.tiny_sd()
    for seed in (1, 2):
        write_lora(pipe, tmp_path / f"{seed}.safetensors", seed)
    pipe.load_lora_weights(tmp_path / "1.safetensors")
    calibrate(world, pipe)
    with capture(pipe, world.provider.spool):
        pipe(PROMPTS[0], **SAMPLING)
        pipe.load_lora_weights(tmp_path / "2.safetensors")
        pipe.load_textual_inversion({"<cat>": torch.ones(pipe.text_encoder.config.hidden_size)})
        pipe(f"{PROMPTS[1]} <cat>", **SAMPLING)
    answer = world.provider.run(world.auditor.request_traffic(world.offer).path, pipe)
    assert len(answer.verified.audit.added) == 1

    with pytest.MonkeyPatch.context() as patch:
        # Both requests, and the first sample of the added model's calibration.
        patch.setattr(InspectionOrder, "drawn_samples", lambda *_: [0, 1, 2])
        found = replayed(world, answer.path)
        assert (found.drawn, found.matched, found.other_models) == (3, 3, 0)
        patch.setattr(InspectionRequestHandler, "_further", lambda *_: None)
        found = replayed(world, answer.path)
        assert (found.matched, found.unchecked, found.escape_chance_single) == (0, 3, 1)
