"""Calibration, a challenge and captured traffic, through each family's stock pipeline."""

import diffusers
import pytest
import torch

from provider_client import capture
from tests.support.logs import prompts_of
from tests.support.pipelines import tiny_ddpm, tiny_flux, tiny_sd, tiny_sd3, tiny_sdxl

CASES = {
    "sd ddim": (tiny_sd, {}),
    "sd v euler": (lambda: tiny_sd("v_prediction"), {"scheduler": "EulerDiscreteScheduler"}),
    "sd ddpm": (tiny_sd, {"scheduler": "DDPMScheduler"}),
    "sd dpm-solver": (tiny_sd, {"scheduler": "DPMSolverMultistepScheduler"}),
    "sd pndm": (tiny_sd, {"scheduler": "PNDMScheduler"}),
    "sd heun non-square": (
        tiny_sd,
        {"scheduler": "HeunDiscreteScheduler", "height": 16, "width": 32},
    ),
    "sdxl": (tiny_sdxl, {}),
    "sd3": (tiny_sd3, {"max_sequence_length": 8}),
    "flux non-square": (tiny_flux, {"height": 32, "width": 16, "max_sequence_length": 8}),
    "unconditional": (tiny_ddpm, {}),
}


@pytest.mark.parametrize(("make", "settings"), CASES.values(), ids=CASES)
def test_each_family_is_audited_and_found_clean(world, make, settings):
    pipe, settings = make(), {"num_inference_steps": 5} | settings
    prompted = not isinstance(pipe, diffusers.DDPMPipeline)
    offer, _ = world.provider.describe(pipe, encoder=None, **settings)
    prompts = prompts_of(80) if prompted else None
    issued = world.auditor.request_calibration(offer, prompts, samples=80, seed=1)
    assert world.provider.run(issued.path, pipe).verified.calibration.held_out == 80
    world.auditor.receive()

    # The server is set up by hand, as a provider's would be, and must arrive at the same profile.
    if name := settings.pop("scheduler", None):
        pipe.scheduler = getattr(diffusers, name).from_config(pipe.scheduler.config)
    batch = {"prompt": prompts[:10], "num_images_per_prompt": 2} if prompted else {"batch_size": 20}
    with capture(pipe, world.provider.spool):
        pipe(**batch, **settings, generator=torch.Generator().manual_seed(0))
    request = world.auditor.request_traffic(offer).path
    audit = world.provider.submit(request, pipe).verified.audit
    assert (audit.verdict, audit.coverage, len(audit.samples)) == ("clean", 1, 20)


def test_img2img_traffic_is_calibrated_and_audited_from_the_spool(world):
    pipe = tiny_sd(kind=diffusers.StableDiffusionImg2ImgPipeline)

    def serve(prompts):
        with capture(pipe, world.provider.spool):
            pipe(prompts, torch.rand(len(prompts), 3, 16, 16), num_inference_steps=10, strength=0.8)

    serve(prompts_of(80))
    offer, _ = world.provider.describe(encoder=None)
    world.provider.submit(world.auditor.request_calibration(offer, traffic=True, samples=80).path)
    world.auditor.receive()
    serve(prompts_of(20))
    audit = world.provider.submit(world.auditor.request_traffic(offer).path).verified.audit
    assert (audit.verdict, audit.coverage, len(audit.samples)) == ("clean", 1, 100)


def test_an_interrupted_run_does_not_generate_again_what_it_has(world):
    pipe, rows = tiny_sd(), []
    offer, _ = world.provider.describe(pipe, encoder=None, num_inference_steps=10)
    request = world.auditor.request_calibration(
        offer, prompts_of(60), samples=60, short=True, seed=1
    ).path

    def interrupt(stage, done, total):
        if done == 40:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        world.provider.run(request, pipe, batch_size=20, progress=interrupt)
    pipe.unet.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    pipe.vae.decoder.register_forward_hook(lambda *_: pytest.fail("the VAE ran"))
    assert world.provider.run(request, pipe).verified.calibration.samples == 60
    assert rows == [2 * 20] * 7
