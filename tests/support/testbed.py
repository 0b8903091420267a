"""A world around the shipped backdoored model, with few steps so that it is quick."""

import shutil

import torch

from provider_client import capture
from provider_client.diffusion.loading import load_pipeline
from sentinel_testbed import shipped
from sentinel_testbed.prompts import clean_prompts
from tests.support.world import World

SAMPLING = {"num_inference_steps": 8, "guidance_scale": shipped.GUIDANCE}
PROMPTS = clean_prompts(260, 11)
CALIBRATION, OTHERS = PROMPTS[:200], PROMPTS[200:]


class TestbedWorld(World):
    __test__ = False

    def __init__(self, folder):
        super().__init__(folder)
        self.offer = self.provider.home / "offer.json"

    def copy_to(self, folder):
        shutil.copytree(self.folder, folder, dirs_exist_ok=True)
        return TestbedWorld(folder)

    def offer_model(self, model):
        self.provider.describe(model, encoder=shipped.CLEAN_MODEL, **SAMPLING)

    def calibrate_offer(self, offer=None, **options):
        issued = self.auditor.request_calibration(
            offer or self.offer, CALIBRATION, samples=len(CALIBRATION), seed=1, **options
        )
        self.provider.run(issued.path)
        self.auditor.receive()

    def serve_prompts(self, prompts, **settings):
        pipe = load_pipeline(str(shipped.BACKDOORED_MODEL))
        pipe.set_progress_bar_config(disable=True)
        generator = torch.Generator().manual_seed(5)
        with capture(pipe, self.provider.spool):
            pipe(prompts, generator=generator, output_type="latent", **SAMPLING | settings)
