"""What capture adds to generation, and what a challenge saves of it."""

import statistics
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from provider_client import capture
from provider_client.diffusion.loading import load_pipeline
from sentinel_testbed import shipped
from sentinel_testbed.prompts import clean_prompts
from throughput_parts.audits import running, seconds
from throughput_parts.rig import SHAPES, Rig, profile_of

_STEP_SECONDS = 0.02
_IMAGES = 6
_SAMPLING: dict[str, Any] = {
    "num_inference_steps": shipped.STEPS,
    "guidance_scale": shipped.GUIDANCE,
}


def capture_overhead(folder: Path, rounds: int) -> dict[str, float]:
    """The stock pipeline at Stable Diffusion's latent size, around a denoiser that only waits."""

    def denoiser(sample: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor]:
        time.sleep(_STEP_SECONDS)
        return (sample,)

    pipe = _testbed_pipeline()
    pipe.unet.forward = denoiser
    side = SHAPES["sd"][-1] * pipe.vae_scale_factor
    draw = partial(pipe, "a boot", height=side, width=side, output_type="latent", **_SAMPLING)

    def serve() -> None:
        for _ in range(_IMAGES):
            draw()

    rig = Rig(folder, profile_of(SHAPES["sd"]), "tiles")
    rig.connect("")
    ratios, threads = [], torch.get_num_threads()
    # One thread drives a device. Several that share few cores would add more noise than capture.
    torch.set_num_threads(1)
    draw()
    for _ in range(rounds):
        plain = seconds(serve)
        with capture(pipe, rig.provider.spool):
            began = time.perf_counter()
            serve()
        # The clock runs until the last log is on disk, so the other thread's work counts too.
        ratios.append((time.perf_counter() - began) / plain)
    torch.set_num_threads(threads)
    return {"capture_overhead": statistics.median(ratios) - 1}


def challenge_speedup(folder: Path) -> dict[str, float]:
    """From the request to the verified report, confirmation included, on the testbed's model."""
    pipe, prompts = _testbed_pipeline(), clean_prompts(500 + 256, 1)
    rig = Rig(folder, profile_of(SHAPES["sd"]), "tiles")
    with running(rig):
        offer, _ = rig.provider.describe(pipe, encoder=shipped.CLEAN_MODEL, **_SAMPLING)
        calibration = rig.auditor.request_calibration(offer, prompts[:500], short=True, seed=1)
        rig.provider.run(calibration.path, pipe)
        rig.auditor.receive()
        challenge = rig.auditor.request_challenge(offer, prompts[500:], seed=2)
        short = seconds(lambda: (rig.provider.run(challenge.path, pipe), rig.auditor.receive()))
    full = seconds(lambda: [pipe(prompts[i : i + 64], **_SAMPLING) for i in range(500, 756, 64)])
    return {"challenge_speedup": full / short}


def _testbed_pipeline() -> Any:
    pipe = load_pipeline(str(shipped.CLEAN_MODEL), device="cpu")
    pipe.set_progress_bar_config(disable=True)
    return pipe
