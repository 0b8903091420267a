"""From a suspect pipeline and its flagged prompts to a repaired model on disk.

1. Draw a few flagged prompts, to show later.
2. Run the chosen method, on every process of the launch.
3. Draw the same prompts again, and write the picture.
4. Write the model, or a LoRA that takes the place of those that the pipeline has.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from PIL import Image

from provider_client.diffusion.contact_sheet import save_contact_sheet
from provider_client.repair.incident import Incident
from provider_client.repair.locate.triggers import without
from provider_client.repair.processes import leads
from provider_client.repair.prompt.default import repair_by_default
from provider_client.repair.prompt.paper import repair_as_published
from provider_client.repair.settings import DetoxSettings, Sources
from provider_client.repair.training.drawing import draw_as_served
from provider_client.repair.training.job import RepairJob
from provider_client.repair.training.lora_file import loaded_loras, save_lora
from provider_client.repair.training.optimiser import autocast_dtype
from provider_client.repair.training.workspace import Workspace
from provider_client.repair.tuning import TUNING, Tuning
from sentinel_core.errors import InputError
from sentinel_core.files import read_text
from sentinel_core.progress import Progress, silently
from sentinel_diffusion.backbone.base import Backbone
from sentinel_diffusion.backbone.families import backbone_of
from sentinel_diffusion.digest import model_digest
from sentinel_diffusion.settings import call_arguments
from sentinel_diffusion.traffic import not_traffic

_METHODS = {"default": repair_by_default, "paper": repair_as_published}
# The others wait while the leader locates, which can outlast NCCL's ten minutes.
_PATIENCE = timedelta(hours=12)


@dataclass(frozen=True)
class RepairResult:
    """How a repair ended. `converged` is the default's own check; the paper's method has none."""

    steps: int
    converged: bool | None


def make_job(
    pipe: Any,
    incident: Incident,
    *,
    settings: DetoxSettings,
    sources: Sources,
    work: Path,
    key: bytes,
    progress: Progress = silently,
    tuning: Tuning = TUNING,
) -> RepairJob:
    """The repair of `pipe`. It keeps its state in the folder `work`, with text under `key`.

    After an interruption, load the suspect model again and call with the same arguments.
    """
    if not incident.texts:
        raise InputError("a repair needs a flagged prompt with more than declared trigger words")
    processes = PartialState(cpu=pipe.device.type == "cpu", timeout=_PATIENCE)
    if processes.num_processes > 1 and pipe.device.type != "cpu":
        pipe.to(processes.device)
    for component in pipe.components.values():
        if isinstance(component, torch.nn.Module):
            component.requires_grad_(False)
    backbone = backbone_of(pipe, incident.profile)
    # What cannot be done is refused before any work.
    autocast_dtype(settings, backbone.denoiser.dtype)
    as_lora = bool(loaded_loras(pipe)) or settings.lora
    variants = read_text(sources.variants) if sources.variants else None
    facts = (incident.texts, incident.profile.id, incident.window, incident.trigger_words)
    arguments = (model_digest(pipe), facts, settings, sources, variants, tuning)
    workspace = Workspace(work, key, repr(arguments), processes, progress)
    return RepairJob(backbone, incident, settings, sources, tuning, workspace, as_lora)


@not_traffic()
def repair(job: RepairJob, *, out: Path, picture: Path) -> RepairResult:
    """Changes the job's pipeline in place. The leader writes it into the empty folder `out`."""
    pipe = job.backbone.pipe
    try:
        shown = _shown_prompts(job)
        before = _pictures(job, shown)
        result = _METHODS[job.settings.method](job)
        after = _pictures(job, shown)
    except torch.OutOfMemoryError:
        # Only the paper's method trains whole weights.
        lora = ", --lora" if job.settings.method == "paper" and not job.as_lora else ""
        raise InputError(
            f"out of device memory; use --gradient-checkpointing{lora} or a larger device"
        ) from None
    if leads():
        items = [
            (image, f"{moment}: {prompt}")
            for prompt, *images in zip(shown, before, after, strict=True)
            for moment, image in zip(("BEFORE", "AFTER"), images, strict=True)
        ]
        title = "Each prompt before and after the repair, from the same seed"
        save_contact_sheet(picture, title, items)
        if job.as_lora:
            scale, words = _lora_scale(job.backbone), job.incident.adapter_words
            save_lora(out, pipe, result.adapters, scale, words)
        else:
            pipe.save_pretrained(out, safe_serialization=True)
    job.workspace.processes.wait_for_everyone()
    return RepairResult(result.steps, result.converged)


def _lora_scale(backbone: Backbone) -> float:
    """The factor that the served call puts on every LoRA."""
    options = call_arguments(backbone.sampler.arguments).get(backbone.ATTENTION_OPTIONS) or {}
    return float(options.get("scale") or 1.0)


def _shown_prompts(job: RepairJob) -> list[str]:
    """Flagged prompts, and where the trigger is known, some of them without it."""
    flagged, unflagged = job.tuning.flagged_shown, job.tuning.cleaned_shown
    if job.settings.method == "paper" and job.sources.reference:
        return _cycled(job.prompts, flagged + unflagged)
    triggers = job.triggers()
    holders = [prompt for prompt in job.prompts if without(triggers, prompt) != prompt]
    cleaned = [without(triggers, prompt) for prompt in holders]
    return _cycled(holders, flagged) + _cycled(cleaned, unflagged)


def _cycled(prompts: Sequence[str], count: int) -> list[str]:
    return [prompts[index % len(prompts)] for index in range(count)]


def _pictures(job: RepairJob, prompts: Sequence[str]) -> list[Image.Image]:
    return draw_as_served(job.backbone, prompts, job.generator("picture")) if leads() else []
