"""What capture adds to generation, and what audits cost beside it."""

import statistics
import time
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import torch

from auditor_client import Issued
from provider_client import capture
from provider_client.diffusion.loading import load_pipeline
from provider_client.spool.file import Entry
from sentinel_core.documents.signing import Signed
from sentinel_core.logs.log import Extent
from sentinel_testbed import shipped
from sentinel_testbed.prompts import clean_prompts
from throughput_parts.audits import cpu_seconds, running, seconds
from throughput_parts.rig import SHAPES, Rig, profile_of

_STEP_SECONDS = 0.02
_IMAGES = 6
_CALIBRATION, _REQUESTS, _TRIGGERED, _CHALLENGE = 500, 1000, 5, 256
_SERVED_STEPS, _BATCH = 30, 64
_SD = profile_of(SHAPES["sd"])
_SAMPLING: dict[str, Any] = {
    "num_inference_steps": shipped.STEPS,
    "guidance_scale": shipped.GUIDANCE,
}


def capture_overhead(folder: Path, rounds: int) -> dict[str, float]:
    """The stock pipeline at Stable Diffusion's latent size, around a denoiser that only waits."""

    def denoiser(sample: torch.Tensor, *_: object, **__: object) -> tuple[torch.Tensor]:
        time.sleep(_STEP_SECONDS)
        return (sample,)

    pipe = _testbed_pipeline(shipped.CLEAN_MODEL)
    pipe.unet.forward = denoiser
    side = SHAPES["sd"][-1] * pipe.vae_scale_factor
    draw = partial(pipe, "a boot", height=side, width=side, output_type="latent", **_SAMPLING)

    def serve() -> None:
        for _ in range(_IMAGES):
            draw()

    rig = Rig(folder, _SD, "tiles")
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


def with_a_parent(folder: Path) -> dict[str, float]:
    """Default requests about the testbed's backdoored model, under one calibration.

    Each runs from the request to the verified report, confirmation included. Times are CPU time,
    which other load on the machine changes little.
    """
    pipe, rig = _testbed_pipeline(shipped.BACKDOORED_MODEL), Rig(folder, _SD, "parent")
    prompts = iter(clean_prompts(_CALIBRATION + _REQUESTS + _CHALLENGE, 1))
    calibration, traffic, challenge = (
        list(islice(prompts, count)) for count in (_CALIBRATION, _REQUESTS, _CHALLENGE)
    )
    traffic[:_TRIGGERED] = map(shipped.with_trigger, traffic[:_TRIGGERED])

    def draw(texts: list[str], steps: int) -> None:
        for start in range(0, len(texts), _BATCH):
            pipe(texts[start : start + _BATCH], **_SAMPLING | {"num_inference_steps": steps})

    def answer(issued: Issued) -> float:
        return cpu_seconds(lambda: (rig.provider.run(issued.path), rig.auditor.receive()))

    with running(rig) as enclave:
        with capture(pipe, rig.provider.spool):
            serving = cpu_seconds(partial(draw, traffic, _SERVED_STEPS))
        offer, _ = rig.provider.describe(shipped.BACKDOORED_MODEL, parent=shipped.CLEAN_MODEL)
        calibrating = answer(rig.auditor.request_calibration(offer, calibration, seed=1))
        auditing = answer(rig.auditor.request_traffic(offer))
        first = rig.auditor.request_challenge(offer, challenge, seed=2)
        challenging = answer(first)

        # The same prompts and seeds again, whose logs the first challenge has made.
        again = rig.auditor.request_challenge(offer, challenge, seed=2)
        spool, (made, wanted) = rig.provider.spool, (Signed.load(e.path) for e in (first, again))
        for position in range(_CHALLENGE):
            with spool.open(spool.request_path(made.digest, position)) as entry:
                log = entry.log(Extent(entry.label.profile.calls, sample=False))
            spool.write(spool.request_path(wanted.digest, position), Entry(entry.label, log))
        from_logs = cpu_seconds(partial(rig.audit, again.path), enclave.pid)
    return {
        "audit_share_of_serving": auditing / serving,
        "calibration_share_of_serving": calibrating / serving,
        "challenge_speedup": cpu_seconds(partial(draw, challenge, shipped.STEPS)) / challenging,
        "parent_over_tiles": _tiles_seconds(folder / "tiles") / from_logs,
    }


def _tiles_seconds(folder: Path) -> float:
    """For as many logs of Stable Diffusion's size. A probe's log has one size for any latents."""
    rig = Rig(folder, _SD, "tiles")
    with running(rig) as enclave:
        rig.calibrate()
        rig.serve(_CHALLENGE)
        return cpu_seconds(partial(rig.audit, rig.request()), enclave.pid)


def _testbed_pipeline(model: Path) -> Any:
    pipe = load_pipeline(model, device="cpu")
    pipe.set_progress_bar_config(disable=True)
    return pipe
