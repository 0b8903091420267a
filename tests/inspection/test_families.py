"""Honest logs of every family must replay, through the whole protocol."""

import diffusers as d
import numpy as np
import pytest
import torch

from inspection_enclave.model import allowed
from inspection_enclave.replay.comparing import ReplayedLog, compare
from provider_client.diffusion.model import Model
from provider_client.diffusion.recording.recorder import record
from sentinel_core.documents.request import Trial
from sentinel_core.logs.prompt import prompt_texts
from tests.support import pipelines
from tests.support.inspection import InspectionWorld, logs_from

FAMILIES = {
    "sd": lambda: pipelines.tiny_sd("v_prediction"),
    "sdxl": pipelines.tiny_sdxl,
    "sd3": pipelines.tiny_sd3,
    "flux": pipelines.tiny_flux,
    "ddpm with learned variance": lambda: pipelines.tiny_ddpm(learned_variance=True),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_an_honest_challenge_and_honest_traffic_are_not_called_forged(tmp_path, family):
    world, pipe = InspectionWorld(tmp_path), FAMILIES[family]()
    text = {} if "ddpm" in family else {"prompt": "a red boot"}
    length = {"max_sequence_length": 8} if family in ("sd3", "flux") else {}
    world.offer_and_calibrate(pipe, num_inference_steps=4, **length)

    replayed = world.replay(world.audit(["a bag"] if text else None, samples=2))
    assert replayed.verified.inspection.verdict == "clean"
    assert (replayed.verified.inspection.replayed.matched, replayed.flagged) == (2, [])
    assert replayed.verified.inspection.replayed.from_seed == 2

    used = torch.Generator().manual_seed(1)
    calls = [text, text | {"generator": used}, text | {"generator": used}]
    traffic = world.replay(world.audit_calls(*calls)).verified.inspection.replayed
    # The digest of a `tnc` log leaves out the samples, which a sampler's noise then sets free.
    unchecked = 2 if "ddpm" in family else 0
    assert (traffic.matched, traffic.unchecked, traffic.from_seed) == (3 - unchecked, unchecked, 1)


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("sdxl", {"negative_prompt": ""}),
        ("sdxl", {"prompt_2": ""}),
        ("sdxl", {"prompt": ["a bag", "a boot"], "prompt_2": ["", "red"]}),
        ("sdxl", {"negative_original_size": (8, 8), "negative_target_size": (16, 16)}),
        ("flux", {"negative_prompt": "", "true_cfg_scale": 4, "max_sequence_length": 8}),
        ("flux", {"sigmas": np.array([1, 0.9, 0.5, 0.1]), "max_sequence_length": 8}),
        ("sd3", {"skip_guidance_layers": [0], "skip_layer_guidance_stop": 0.9}),
    ],
)
def test_no_call_that_a_user_can_make_frames_the_provider(family, call):
    pipe = FAMILIES[family]()
    for entry in record(pipe, (), {"prompt": "a bag", "num_inference_steps": 4} | call)[1]:
        profile, texts = entry.label.profile, prompt_texts(entry.label.prompt)
        subject = ReplayedLog(entry.log, texts, None, False, [0, profile.calls - 1])
        assert compare(pipe, profile, profile.sampler, subject, 0).outcome == "matched"


@pytest.mark.parametrize(
    "scheduler", [name for name in allowed.SCHEDULERS if not name.startswith(("EDM", "Flow"))]
)
def test_each_sampler_follows_its_own_log_and_no_other_seeds(scheduler):
    pipe = pipelines.tiny_sd()
    pipe.scheduler = getattr(d, scheduler).from_config(pipe.scheduler.config, skip_prk_steps=True)
    profile = Model(pipe).probe(num_inference_steps=5)
    (log,) = logs_from(pipe, profile, [Trial("a bag", 7)])

    def outcome(seed, seeded):
        subject = ReplayedLog(log, {"prompt": "a bag"}, seed, seeded, [0, profile.calls - 1])
        return compare(pipe, profile, profile.sampler, subject, 0).outcome

    assert (outcome(7, True), outcome(8, True)) == ("matched", "mismatched")
    assert outcome(None, False) == "matched"


def test_a_config_cannot_make_a_replay_draw_endless_noise():
    pipe, trial = pipelines.tiny_ddpm(), Trial("", 1)
    profile = Model(pipe).probe(num_inference_steps=4)
    (log,) = logs_from(pipe, profile, [trial])
    pipe.unet.register_to_config(sample_size=1000)
    with pytest.raises(ValueError, match="far more noise"):
        compare(pipe, profile, profile.sampler, ReplayedLog(log, {}, 1, True, [0]), 0)
