"""Honest logs of every family must replay, through the whole protocol."""

import diffusers as d
import pytest
import torch

from inspection_enclave import allowed
from inspection_enclave.replay.comparing import Subject, compare
from provider_client.diffusion.model import Model
from sentinel_core.request import Trial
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
    if family == "sdxl":
        calls[0] = text | {"negative_prompt": ""}
    traffic = world.replay(world.audit_calls(*calls)).verified.inspection.replayed
    assert (traffic.matched, traffic.from_seed) == (3, 1)


@pytest.mark.parametrize(
    "scheduler", [name for name in allowed.SCHEDULERS if not name.startswith(("EDM", "Flow"))]
)
def test_each_sampler_follows_its_own_log_and_no_other_seeds(scheduler):
    pipe = pipelines.tiny_sd()
    pipe.scheduler = getattr(d, scheduler).from_config(pipe.scheduler.config, skip_prk_steps=True)
    profile = Model(pipe).probe(num_inference_steps=5)
    (log,) = logs_from(pipe, profile, [Trial("a bag", 7)])

    def outcome(seed, seeded):
        subject = Subject(log, {"prompt": "a bag"}, seed, seeded, [0, profile.calls - 1])
        return compare(pipe, profile, profile.sampler, subject, 0).outcome

    assert (outcome(7, True), outcome(8, True)) == ("matched", "mismatched")
    assert outcome(None, False) == "matched"
