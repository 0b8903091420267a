"""From a suspect pipeline and its flagged prompts to a repaired model on disk."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from accelerate import PartialState
from PIL import Image
from safetensors.torch import save_file

from provider_client.diffusion.contact_sheet import save_contact_sheet
from provider_client.repair.locate.triggers import without
from provider_client.repair.prompt.default import repair_by_default
from provider_client.repair.prompt.paper import repair_as_published
from provider_client.repair.settings import PICTURE, DetoxSettings, Sources
from provider_client.repair.training.drawing import draw_as_served
from provider_client.repair.training.job import RepairJob
from provider_client.repair.training.workspace import Workspace
from sentinel_core.documents.report import Window
from sentinel_core.errors import InputError
from sentinel_core.files import read_text
from sentinel_core.logs.profile import Profile
from sentinel_core.progress import Progress
from sentinel_diffusion.backbone.families import backbone_of
from sentinel_diffusion.digest import model_digest

LORA_FILE = "pytorch_lora_weights.safetensors"

_METHODS = {"default": repair_by_default, "paper": repair_as_published}
_FLAGGED_SHOWN, _CLEANED_SHOWN = 3, 2
_HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
# The others wait while the main process locates, which can outlast NCCL's ten minutes.
_PATIENCE = timedelta(hours=12)


@dataclass(frozen=True)
class RepairResult:
    """`converged` says whether the default's own check found the trigger gone; the paper has none.

    Of several processes, only the one with `is_main` has written the model and the picture.
    """

    steps: int
    converged: bool | None
    is_main: bool


def repair(
    pipe: Any,
    prompts: Sequence[str],
    *,
    profile: Profile,
    window: Window,
    settings: DetoxSettings,
    sources: Sources,
    work: Path,
    out: Path,
    progress: Progress,
) -> RepairResult:
    """Changes `pipe` in place, and writes it, or a LoRA for it, into the empty folder `out`.

    `work` holds private prompts and images. After an interruption, load the suspect model again
    and call with the same arguments.
    """
    job = make_job(
        pipe,
        prompts,
        profile=profile,
        window=window,
        settings=settings,
        sources=sources,
        work=work,
        progress=progress,
    )
    is_main = bool(job.workspace.processes.is_main_process)
    try:
        shown = _shown_prompts(job)
        before = _pictures(job, shown) if is_main else []
        result = _METHODS[settings.method](job)
        after = _pictures(job, shown) if is_main else []
    except torch.OutOfMemoryError:
        raise InputError(
            "out of device memory; use gradient checkpointing, half precision or a LoRA"
        ) from None
    if is_main:
        items = [
            (image, f"{moment}: {prompt}")
            for prompt, *images in zip(shown, before, after, strict=True)
            for moment, image in zip(("BEFORE", "AFTER"), images, strict=True)
        ]
        save_contact_sheet(
            work / PICTURE, "Each prompt before and after the repair, from the same seed", items
        )
        if settings.lora:
            save_file(result.lora, out / LORA_FILE, metadata={"format": "pt"})
        else:
            pipe.save_pretrained(out, safe_serialization=True)
    job.workspace.processes.wait_for_everyone()
    return RepairResult(result.steps, result.converged, is_main)


def make_job(
    pipe: Any,
    prompts: Sequence[str],
    *,
    profile: Profile,
    window: Window,
    settings: DetoxSettings,
    sources: Sources,
    work: Path,
    progress: Progress,
) -> RepairJob:
    prompts = list(dict.fromkeys(prompts))
    if not prompts:
        raise InputError("a repair needs at least one flagged prompt")
    processes = PartialState(cpu=pipe.device.type == "cpu", timeout=_PATIENCE)
    if processes.num_processes > 1 and pipe.device.type != "cpu":
        pipe.to(processes.device)
    backbone = backbone_of(pipe, profile)
    autocast = autocast_dtype(settings, backbone.denoiser.dtype)
    if settings.gradient_checkpointing:
        backbone.denoiser.enable_gradient_checkpointing()
    variants = read_text(sources.variants) if sources.variants else None
    arguments = (model_digest(pipe), prompts, profile.id, window, settings, sources, variants)
    workspace = Workspace(work, repr(arguments), processes, progress)
    return RepairJob(backbone, prompts, window, settings, sources, workspace, autocast)


def autocast_dtype(settings: DetoxSettings, weights: torch.dtype) -> torch.dtype | None:
    # `accelerate launch --mixed_precision` passes its choice in this variable.
    precision = settings.mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    dtype = _HALF_DTYPES.get(precision)
    if dtype and weights not in (dtype, torch.float32):
        raise InputError(f"mixed precision {precision} does not go with weights in {weights}")
    return dtype


def _shown_prompts(job: RepairJob) -> list[str]:
    """Flagged prompts, and where the trigger is known, some of them without it."""
    if job.settings.method == "paper" and job.sources.reference:
        return _cycled(job.prompts, _FLAGGED_SHOWN + _CLEANED_SHOWN)
    triggers = job.triggers()
    holders = [prompt for prompt in job.prompts if without(triggers, prompt) != prompt]
    cleaned = [without(triggers, prompt) for prompt in holders]
    return _cycled(holders, _FLAGGED_SHOWN) + _cycled(cleaned, _CLEANED_SHOWN)


def _cycled(prompts: Sequence[str], count: int) -> list[str]:
    return [prompts[index % len(prompts)] for index in range(count)]


def _pictures(job: RepairJob, prompts: Sequence[str]) -> list[Image.Image]:
    return draw_as_served(job.backbone, prompts, job.generator("picture"))
