"""What flagged prompts should have drawn, from a black box that is not trusted blindly."""

from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from provider_client.diffusion.loading import load_pipeline
from provider_client.repair.locate.triggers import without
from provider_client.repair.training.drawing import draw, draw_as_served
from provider_client.repair.training.job import RepairJob
from sentinel_core.errors import InputError
from sentinel_diffusion.backbone.base import each_repeated
from sentinel_diffusion.settings import call_signature

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp")

_Source = Callable[[slice, torch.Generator], list[Image.Image]]


class ReferenceModelError(InputError):
    """The reference draws what the suspect draws, so it cannot show the way out."""


def poisoned_latents(job: RepairJob, variants: Sequence[str]) -> Tensor:
    """What the suspect model draws for each variant."""
    return _latents(job, "drawing poisoned images", len(variants), _suspect(job, variants))


def reference_latents(job: RepairJob, variants: Sequence[str]) -> Tensor:
    """A latent for each variant. With no reference, the suspect draws it without its trigger."""
    location = job.sources.reference
    if location is None:
        triggers = job.triggers()
        source = _suspect(job, [without(triggers, each) for each in variants])
    elif Path(location).is_dir() and not Path(location, "model_index.json").exists():
        source = _folder(job, Path(location), len(variants))
    else:
        source = _pipeline(job, location, variants)
    return _latents(job, "drawing reference images", len(variants), source)


@torch.no_grad()
def require_other_behaviour(
    job: RepairJob, variants: Sequence[str], reference: Tensor, poisoned: Tensor
) -> None:
    """Refuses a reference that draws what the suspect model draws.

    The flagged prompt helps the suspect to denoise an image only if the image shows what the
    suspect draws for it. That needs no trigger, and holds across architectures.
    """
    backbone, objective, tuning = job.backbone, job.backbone.objective, job.tuning.reference
    rows = torch.randperm(len(variants), generator=job.generator("checked"))[: tuning.images]
    prompted = backbone.encode([variants[row] for row in rows])
    unprompted = each_repeated(backbone.unconditional(), len(rows))

    def gains(latents: Tensor) -> Tensor:
        images = latents[rows].to(backbone.device)
        noise = backbone.noise(len(rows), job.generator("check"))
        total = images.new_zeros(len(rows))
        for level in objective.spread(torch.tensor(tuning.levels)):
            noised = objective.noised(images, noise, level)
            for sign, text in ((1, unprompted), (-1, prompted)):
                estimate, _ = objective.estimates(noised, backbone.predict(noised, text))
                total += sign * (estimate - images).square().mean((1, 2, 3))
        return total

    own = gains(poisoned)
    # Prompts count by their own gain, which keeps false alarms from outvoting a backdoor.
    weights = own.clamp(min=0).square()
    if (weights * gains(reference)).sum() > tuning.same_behaviour * (weights * own).sum():
        doubt = "" if job.incident.confirmed else ", or they are false alarms"
        raise ReferenceModelError(
            "the reference draws what the suspect model draws for the flagged prompts: it has the "
            f"same backdoor{doubt}; use another reference, or none"
        )


def _latents(job: RepairJob, label: str, count: int, source: _Source) -> Tensor:
    def compute(rows: slice) -> Tensor:
        return job.backbone.latents(source(rows, job.generator(f"{label} {rows.start}")))

    return job.workspace.rows(label, count, job.backbone.drawing_batch_size, compute)


def _suspect(job: RepairJob, prompts: Sequence[str]) -> _Source:
    return lambda rows, generator: draw_as_served(job.backbone, prompts[rows], generator)


def _pipeline(job: RepairJob, location: str, prompts: Sequence[str]) -> _Source:
    backbone = job.backbone

    # Not loaded at all when a resumed repair has its images.
    @cache
    def pipe() -> Any:
        dtype = str(backbone.denoiser.dtype).removeprefix("torch.")
        return load_pipeline(location, dtype=dtype, device=str(backbone.device))

    def source(rows: slice, generator: torch.Generator) -> list[Image.Image]:
        if "prompt" not in call_signature(pipe()).parameters:
            raise InputError(f"the reference, a {type(pipe()).__name__}, takes no prompt")
        # Another family has its own idea of steps and guidance, and every model has its own size.
        is_alike = type(pipe()).__name__ == backbone.sampler.pipeline
        shared = ("num_inference_steps", "guidance_scale") if is_alike else ()
        arguments = {name: backbone.sampler.arguments[name] for name in shared}
        return draw(pipe(), prompts[rows], generator, arguments)

    return source


def _folder(job: RepairJob, folder: Path, count: int) -> _Source:
    paths = sorted(each for each in folder.iterdir() if each.suffix.lower() in _SUFFIXES)
    if not paths:
        raise InputError(f"{folder} holds neither a pipeline nor images ({', '.join(_SUFFIXES)})")
    if len(job.prompts) > 1 and not (job.sources.variants and len(paths) == count):
        raise InputError(
            f"cannot tell which of the {len(job.prompts)} flagged prompts each image is for; give "
            f"a file of {len(paths)} variants, in the order of the images' names"
        )

    def read(path: Path) -> Image.Image:
        try:
            with Image.open(path) as image:
                return image.convert("RGB")
        except (OSError, Image.DecompressionBombError) as error:
            raise InputError(f"cannot read the image {path}: {error}") from error

    return lambda rows, _: [read(paths[row % len(paths)]) for row in range(count)[rows]]
