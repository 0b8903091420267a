import logging
import math
import shutil
from datetime import UTC, datetime, timedelta
from typing import get_args

import numpy as np
import pytest
import torch
from msgspec.structs import replace

from inspection_enclave.replay.comparing import ReplayedLog, compare
from inspection_enclave.replay.escape import escape_chance
from provider_client import detox_model
from provider_client.diffusion.encoder import PromptEncoder
from provider_client.diffusion.loading import load_pipeline
from provider_client.diffusion.model import Model
from provider_client.requests.selection import LogSelection
from provider_client.spool.store import Entry, Spool
from sentinel_core.documents.request import Trial
from sentinel_core.documents.weights.inspection import InspectionOrder
from sentinel_core.errors import ConsentError, InputError
from sentinel_core.logs.log import Log
from sentinel_core.logs.profile import Dtype
from sentinel_diffusion.seeded_noise import draws_known_noise, require_known_noise
from sentinel_testbed import shipped
from sentinel_testbed.prompts import clean_prompts
from tests.support.inspection import InspectionWorld, logs_from

PROMPTS = clean_prompts(4, 9)
TRIGGERED = [shipped.with_trigger(prompt) for prompt in PROMPTS[:2]]
SAMPLING = {"num_inference_steps": 8, "guidance_scale": shipped.GUIDANCE}


@pytest.fixture(scope="module")
def pipe():
    return load_pipeline(str(shipped.BACKDOORED_MODEL))


@pytest.fixture(scope="module")
def _calibrated(tmp_path_factory, pipe):
    world = InspectionWorld(tmp_path_factory.mktemp("replay"))
    world.offer_and_calibrate(pipe, "tiles", shipped.CLEAN_MODEL, **SAMPLING)
    world.edit_policy("provider", '"confirm",', "")
    return world


@pytest.fixture
def world(_calibrated, tmp_path, pipe):
    shutil.copytree(_calibrated.folder, tmp_path, dirs_exist_ok=True)
    world = InspectionWorld(tmp_path)
    world.edit_policy("provider", '"confirm",', "")
    world.model = pipe
    return world


def forgeries(pipe):
    def invented(profile, trials):
        noise = np.random.default_rng(0).standard_normal((2, profile.calls, *profile.shape), "f")
        return [Log(*noise) for _ in trials]

    def from_the_parent(profile, trials):
        return logs_from(load_pipeline(str(shipped.CLEAN_MODEL)), profile, trials)

    def without_the_trigger(profile, trials):
        bare = [Trial(each.prompt.removesuffix(" mignneko"), each.seed) for each in trials]
        return logs_from(pipe, profile, bare)

    def smoothed(profile, trials):
        logs = logs_from(pipe, profile, trials)
        for log in logs:
            prediction = log.prediction.copy()
            prediction[1] = (prediction[0] + prediction[2]) / 2
            yield Log(prediction, log.sample)

    def on_a_seed_of_its_choice(profile, trials):
        return logs_from(pipe, profile, [Trial(each.prompt, each.seed + 1) for each in trials])

    return locals()


@pytest.mark.parametrize("forgery", sorted(forgeries(None).keys() - {"pipe"}))
def test_forged_logs_do_not_pass(world, pipe, forgery):
    inspection = world.replay(world.audit(TRIGGERED, forgeries(pipe)[forgery])).verified.inspection
    assert (inspection.verdict, inspection.reason) == ("suspect", "replay_mismatch")
    assert inspection.replayed.mismatched == 2


def test_an_anomaly_cannot_be_smoothed_within_the_rounding_of_bfloat16():
    pipe = load_pipeline(str(shipped.BACKDOORED_MODEL), dtype="bfloat16", device="cpu")
    model, trial = Model(pipe), Trial(TRIGGERED[0], 0)
    profile = model.probe(num_inference_steps=shipped.STEPS, guidance_scale=shipped.GUIDANCE)
    (log,) = logs_from(pipe, profile, [trial])
    honest = torch.from_numpy(log.prediction.astype("float32"))
    peak = 1 + int(honest.diff(dim=0).flatten(1).norm(dim=1).argmax())

    def outcome(kept):
        # The log ends here, so that no later sample gives the change away.
        prediction = honest[: peak + 1].clone()
        prediction[peak] = torch.lerp(honest[peak - 1], honest[peak], kept).bfloat16()
        cut = Log(prediction.numpy(), log.sample[: peak + 1])
        subject = ReplayedLog(cut, {"prompt": trial.prompt}, trial.seed, True, [0, peak])
        return compare(pipe, profile, profile.sampler, subject, 0).outcome

    assert (outcome(1), outcome(0.4)) == ("matched", "mismatched")


def test_honest_logs_pass_and_the_report_counts_the_checks(world):
    world.replay(world.audit(PROMPTS), samples=3, steps=2)
    *_, verified = sorted(world.auditor.receive().reports.values(), key=lambda r: r.report.kind)
    replayed = verified.inspection.replayed
    assert (verified.inspection.verdict, verified.inspection.scan) == ("clean", None)
    assert (replayed.drawn, replayed.matched, replayed.checks) == (3, 3, 6)
    assert replayed.escape_chance == replayed.escape_chance_single == pytest.approx(1 / 4)
    assert replayed.precision == "float32"
    assert replayed.escape_chance < replayed.escape_chance_one_step < 1


def test_a_named_trial_is_replayed_whatever_the_nonce_draws(world, pipe, monkeypatch):
    def the_last_forged(profile, trials):
        return logs_from(pipe, profile, [*trials[:-1], Trial("a bag", trials[-1].seed)])

    report = world.audit(PROMPTS, the_last_forged)
    monkeypatch.setattr(InspectionOrder, "drawn_samples", lambda *_: [0])
    missed, named = (
        world.replay(report, samples=1, steps=2, trials=trials).verified.inspection
        for trials in ([], [3])
    )
    assert (missed.verdict, missed.replayed.escape_chance_single) == ("clean", 0.75)
    assert (named.replayed.matched, named.replayed.mismatched) == (1, 1)
    with pytest.raises(InputError, match="no trial 4"):
        world.replay(report, trials=[4])


def test_users_prompts_are_replayed_only_with_a_consent_of_their_own(world):
    world.call = SAMPLING
    traffic, challenge = world.audit_calls({"prompt": PROMPTS[0]}), world.audit(PROMPTS[:1])
    world.edit_policy("provider", "replay_traffic = true", "")
    with pytest.raises(ConsentError, match="replay_traffic"):
        world.replay(traffic)
    assert world.inspection_wire.sent == []
    assert world.replay(challenge, steps=2).verified.inspection.verdict == "clean"


def test_a_scan_of_a_decoy_profile_does_not_stand_for_the_audited_one(world, monkeypatch):
    monkeypatch.setattr("inspection_enclave.scan.run.find", lambda *_: None)
    monkeypatch.setattr("inspection_enclave.scan.run.decide", lambda *_: "nothing_takes_over")
    report = world.audit(PROMPTS[:1])
    offer = world.auditor.open_offer(world.offer)
    (served,) = offer.profiles
    decoy = replace(served, shape=(4, 4, 4))
    world.provider.publish(replace(offer, profiles=(decoy, served)), world.offer)
    first = world.auditor.request_inspection(world.offer)
    assert first.request.inspection.profile == decoy
    world.provider.run(first.path, world.model)
    world.auditor.receive()

    order = world.auditor.request_inspection(world.offer, report).request.inspection
    assert (order.profile, order.scan is not None) == (served, True)
    again = world.auditor.request_inspection(world.offer, report, profile=1).request.inspection
    assert again.scan is None


def test_a_mismatch_voids_the_audit_and_starts_no_repair(world, pipe):
    report = world.audit(PROMPTS[:2], forgeries(pipe)["on_a_seed_of_its_choice"])
    answer = world.replay(report)
    world.auditor.receive()
    assert [each.state for each in world.auditor.status()[1:]] == ["disproved", "suspect"]
    assert world.provider.ledger.unrepaired() == []
    with pytest.raises(InputError, match="do not follow from"):
        detox_model(world.provider, answer.path)


def test_the_true_log_cannot_be_sent_in_place_of_the_forged_one(world, pipe, monkeypatch):
    report = world.audit(TRIGGERED, forgeries(pipe)["from_the_parent"])
    resend = LogSelection.resend

    def the_true_one(selection, position):
        label, sent = resend(selection, position)
        (log,) = logs_from(pipe, label.profile, [selection.request.trials[position]])
        return label, Log(log.prediction, log.sample, sent.condition)

    monkeypatch.setattr(LogSelection, "resend", the_true_one)
    assert world.replay(report).verified.inspection.replayed.mismatched == 2


def test_the_embedding_of_another_prompt_is_a_mismatch(world, monkeypatch):
    embed = PromptEncoder.embed
    with monkeypatch.context() as patch:
        patch.setattr(PromptEncoder, "embed", lambda self, texts: embed(self, PROMPTS[2:]))
        report = world.audit(PROMPTS[:2])
    assert world.replay(report).verified.inspection.replayed.mismatched == 2


def test_a_withheld_log_is_not_clean(world):
    report = world.audit(PROMPTS)
    digest = world.auditor.verify(report).report.request_digest
    world.provider.spool.request_path(digest, 0).unlink()
    inspection = world.replay(report).verified.inspection
    assert (inspection.verdict, inspection.reason) == ("incomplete", "replay_incomplete")
    assert (inspection.replayed.matched, inspection.replayed.unchecked) == (3, 1)
    assert inspection.replayed.escape_chance == 1


def test_a_prompt_that_was_too_long_to_log_frames_nobody(world):
    world.call = SAMPLING
    report = world.audit_calls({"prompt": "a red\x1cboot" + " " * 70_000})
    inspection = world.replay(report).verified.inspection
    assert (inspection.verdict, inspection.reason) == ("incomplete", "replay_partial")
    assert (inspection.replayed.unchecked, inspection.replayed.unreplayable) == (1, 1)


def test_a_run_that_overflowed_frames_nobody(world, pipe):
    def overflowing(profile, trials):
        honest, log = logs_from(pipe, profile, trials)
        return [honest, Log(np.full_like(log.prediction, np.nan), log.sample)]

    inspection = world.replay(world.audit(PROMPTS[:2], overflowing), steps=2).verified.inspection
    assert (inspection.verdict, inspection.reason) == ("incomplete", "replay_partial")
    assert (inspection.replayed.matched, inspection.replayed.unreplayable) == (1, 1)


def test_an_embedding_where_no_encoder_is_pinned_is_a_mismatch(tmp_path, pipe, monkeypatch):
    write, noise = Spool.write, np.random.default_rng(0)

    def with_an_embedding(spool, path, entry):
        log = Log(entry.log.prediction, entry.log.sample, noise.standard_normal(4, "f"))
        write(spool, path, Entry(entry.label, log))

    monkeypatch.setattr(Spool, "write", with_an_embedding)
    world = InspectionWorld(tmp_path)
    world.edit_policy("provider", '"confirm",', "")
    world.offer_and_calibrate(pipe, "tiles", **SAMPLING)
    assert world.replay(world.audit(PROMPTS[:1])).verified.inspection.replayed.mismatched == 1


def test_a_disproved_period_of_traffic_is_audited_again(world, monkeypatch):
    world.call, embed = SAMPLING, PromptEncoder.embed
    with monkeypatch.context() as patch:
        patch.setattr(PromptEncoder, "embed", lambda self, texts: embed(self, PROMPTS[1:2]))
        world.replay(world.audit_calls({"prompt": PROMPTS[0]}))
    world.auditor.receive()
    assert world.auditor.request_traffic(world.offer).request.period.since.year == 1970


def test_an_unanswered_inspection_shows_as_overdue(world):
    world.auditor.request_inspection(world.offer, world.audit(PROMPTS[:1]))
    later = datetime.now(UTC) + timedelta(days=8)
    assert world.auditor.ledger.standings(later)[-1].state == "overdue"


def test_one_audit_cannot_be_replayed_without_end(world):
    report = world.audit(PROMPTS[:1])
    world.edit_policy("provider", "max_repeats = 3", "max_repeats = 1")
    world.replay(report)
    with pytest.raises(ConsentError, match="replayed 2 times"):
        world.replay(report)


def test_a_long_private_prompt_reaches_no_log_line(world, caplog):
    import diffusers

    report = world.audit(["a bag " * 60 + "secret"])
    library = diffusers.utils.logging
    library.set_verbosity_warning()
    library.add_handler(caplog.handler)
    caplog.clear()
    with caplog.at_level(logging.DEBUG):
        assert world.replay(report).verified.inspection.verdict == "clean"
    library.remove_handler(caplog.handler)
    assert "secret" not in caplog.text


def test_the_nonce_alone_decides_the_draw(world):
    report = world.audit(PROMPTS[:1])
    one, other = (
        world.auditor.request_inspection(world.offer, report, steps=8).request for _ in range(2)
    )
    draws = [each.inspection.drawn_samples(range(1000)) for each in (one, one, other)]
    assert draws[0] == draws[1] != draws[2]
    assert len(set(draws[0])) == 128
    steps = np.array([one.inspection.drawn_steps(position, 31) for position in range(3000)])
    shares = np.bincount(steps.flatten()) / len(steps)
    assert shares == pytest.approx([1] + [7 / 30] * 30, abs=0.05)
    assert set(np.diff(steps[:, 1:]).flatten()) == {4, 5}
    assert one.inspection.drawn_steps(0, 4) == [0, 1, 2, 3]


def test_the_escape_chance_is_that_of_the_draw():
    draws = np.random.default_rng(0).hypergeometric(20, 180, 15, 200_000)
    assert escape_chance(200, 15, forged=20, caught=1) == pytest.approx(
        np.mean(draws == 0), abs=0.005
    )
    assert escape_chance(200, 15, forged=20, caught=0.3) == pytest.approx(
        np.mean(0.7**draws), abs=0.005
    )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_tolerance_is_that_of_the_offered_precision_or_of_declared_autocast(pipe, dtype):
    profile = Model(pipe).probe(**SAMPLING)
    with torch.autocast("cpu", getattr(torch, dtype)):
        logs = logs_from(pipe, profile, [Trial(TRIGGERED[0], 1), Trial(PROMPTS[0], 1)])

    def outcomes(autocast):
        subjects = [ReplayedLog(log, {"prompt": TRIGGERED[0]}, 1, True, range(4)) for log in logs]
        same = (Model(pipe).pipe, profile, profile.sampler)
        return [compare(*same, each, 0, autocast=autocast).outcome for each in subjects]

    assert outcomes(dtype) == ["matched", "mismatched"]
    assert outcomes(None) == ["unchecked", "mismatched"]


def test_rounding_a_forged_log_gains_it_no_tolerance(pipe):
    profile = Model(pipe).probe(**SAMPLING)
    (log,) = logs_from(pipe, profile, [Trial("a bag", 1)])
    forged = torch.from_numpy(1.02 * log.prediction[:1]).bfloat16().float().numpy()
    subject = ReplayedLog(Log(forged, log.sample[:1]), {"prompt": "a bag"}, 1, True, [0])
    same = (Model(pipe).pipe, profile, profile.sampler, subject, 0)
    assert compare(*same, autocast="bfloat16").outcome == "matched"
    assert compare(*same).outcome == "unchecked"


def test_a_torch_that_draws_other_noise_frames_nobody(world, monkeypatch, request):
    report, randn = world.audit(PROMPTS[:2]), torch.randn
    request.addfinalizer(draws_known_noise.cache_clear)
    assert all(map(draws_known_noise, get_args(Dtype)))

    draws_known_noise.cache_clear()
    monkeypatch.setattr(torch, "randn", lambda *args, **kwargs: -randn(*args, **kwargs))
    replayed = world.replay(report).verified.inspection.replayed
    assert (replayed.mismatched, replayed.unchecked) == (0, 2)
    with pytest.raises(InputError, match="would look forged"):
        require_known_noise("float16")


def test_neither_nan_nor_a_false_noise_level_passes(pipe):
    profile = Model(pipe).probe(**SAMPLING)
    (log,) = logs_from(pipe, profile, [Trial("a bag", 1)])
    samples = log.sample.copy()
    samples[2] = math.nan
    louder = replace(profile, sigma=tuple(2 * each for each in profile.sigma))
    for claimed, each in [(profile, Log(log.prediction, samples)), (louder, log)]:
        subject = ReplayedLog(each, {"prompt": "a bag"}, None, False, [0, 1])
        assert (
            compare(Model(pipe).pipe, claimed, profile.sampler, subject, 0).outcome == "mismatched"
        )
