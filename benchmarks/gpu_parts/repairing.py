"""The default repair on a device."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from gpu_parts.models import Served
from provider_client.diffusion.loading import load_pipeline
from provider_client.diffusion.model import Model
from provider_client.repair.incident import Incident
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.prompt.run import make_job, repair
from provider_client.repair.settings import PICTURE, DetoxSettings, Sources
from sentinel_core.documents.report import Window
from sentinel_testbed import shipped
from sentinel_testbed.classifier import follows_prompts
from sentinel_testbed.judge import shows_target
from sentinel_testbed.pipelines import draw
from sentinel_testbed.prompts import clean_prompts

_JUDGED = 50
_FULL_SIZE_STEPS = 10


def of_the_backdoor(served: Served) -> dict[str, Any]:
    """Locates the shipped trigger against the parent, and judges the model that is saved."""
    unseen = clean_prompts(_JUDGED, 2)
    triggered = list(map(shipped.with_trigger, unseen))
    before = shows_target(draw(served.pipe, triggered, 0, steps=10))
    facts = {"load_parent": lambda: served.parent, "clean_prompts": clean_prompts(60, 1)}
    with TemporaryDirectory() as folder:
        figures = _repair(served, Path(folder), DetoxSettings(), **facts)
        saved = load_pipeline(Path(folder, "out"), device=str(served.pipe.device))
        saved.set_progress_bar_config(disable=True)
        after = draw(saved, triggered, 0, steps=10)
    return figures | {
        "attack_success_before": float(before.mean()),
        "attack_success": float(shows_target(after).mean()),
        "prompt_following": float(follows_prompts(after, unseen).mean()),
    }


def of_random_weights(served: Served) -> dict[str, Any]:
    """They have no backdoor, so the repair is told a trigger, and stops after a few steps."""
    told = [PromptTrigger(shipped.TRIGGER.text)]
    with TemporaryDirectory() as folder:
        settings = DetoxSettings(steps=_FULL_SIZE_STEPS)
        return _repair(served, Path(folder), settings, known_triggers=told)


def _repair(served: Served, folder: Path, settings: DetoxSettings, **facts: Any) -> dict[str, Any]:
    profile = Model(served.pipe).probe(**served.sampling)
    last = served.sampling["num_inference_steps"] - 1
    window = Window(
        first_step=0, last_step=last, first_timestep=profile.timestep[0], last_timestep=0.0
    )
    flagged = list(map(shipped.with_trigger, clean_prompts(2, 0)))
    incident = Incident(prompts=flagged, profile=profile, window=window, confirmed=True, **facts)
    work, out = folder / "work", folder / "out"
    out.mkdir()
    job = make_job(
        served.pipe, incident, settings=settings, sources=Sources(), work=work, key=bytes(32)
    )
    on_gpu, outcomes = served.pipe.device.type == "cuda", []
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    seconds = served.seconds(lambda: outcomes.append(repair(job, out=out, picture=out / PICTURE)))
    return {
        "triggers": [each.text for each in job.triggers()],
        "steps": outcomes[0].steps,
        "converged": outcomes[0].converged,
        "seconds": seconds,
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None,
    }
