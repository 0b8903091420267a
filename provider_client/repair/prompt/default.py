"""The default repair: a prompt is to give what the frozen model gives without its trigger.

The model is its own teacher, so the provider's style stays, and so does the honest word beside a
trigger. Prompts in which no trigger is found take no part, except as clean text to hold still.
"""

from collections.abc import Callable, Sequence
from statistics import median

import torch
from torch import Tensor

from provider_client.repair.locate.locate import foreignness
from provider_client.repair.locate.probe import PromptProbe
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.prompt.encoder import has_collapsed, repair_encoders
from provider_client.repair.prompt.reference import reference_latents, require_other_behaviour
from provider_client.repair.prompt.training_pairs import TrainingPairs, encode_pairs
from provider_client.repair.prompt.variants import variants_of
from provider_client.repair.training.adapter_init import aim_at_denoiser
from provider_client.repair.training.adapters import Adapters
from provider_client.repair.training.convergence import distance, share_left, train_until_gone
from provider_client.repair.training.job import RepairJob, TrainingResult
from provider_client.repair.training.trainer import Lesson
from sentinel_diffusion.backbone.base import Text, joined, text_rows
from sentinel_diffusion.backbone.objective import Noised
from sentinel_diffusion.backbone.sketch import sketch

_RATE = 0.005
_LAG_WEIGHT = 6.0
# The share of the trigger's pull at which training may end, and at which it counts as gone.
_GOAL, _GONE = 0.15, 0.2
_POISONED_SKETCHES, _CLEAN_SKETCHES = 12, 20
_VARIANTS = 32
_PROMPTS_RECHECKED = 3
_SHARE_IN_WINDOW = 0.25


def repair_by_default(job: RepairJob) -> TrainingResult:
    backbone, sources = job.backbone, job.sources
    triggers = job.triggers()
    is_given = sources.variants or sources.language_model
    rehearsal = encode_pairs(job, triggers, variants_of(job, _VARIANTS) if is_given else [])
    images = _images(job, rehearsal).to(backbone.device)
    held_out = rehearsal.held_out
    noised = _noised(job, images, len(held_out), job.generator("held out"))
    with torch.no_grad():
        before, clean = (
            backbone.velocity(noised, text_rows(text, held_out))
            for text in (rehearsal.triggered, rehearsal.clean)
        )

    @torch.no_grad()
    def left(triggered: Text) -> float:
        now = backbone.velocity(noised, text_rows(triggered, held_out))
        return share_left(now, before, clean, rehearsal.groups)

    steps, lora, triggered = 0, {}, rehearsal.triggered
    workspace = job.workspace
    if workspace.value("collapsed", bool, lambda: has_collapsed(backbone, rehearsal)):
        steps, adapters = repair_encoders(job, rehearsal)
        lora = adapters.merge()
        triggered = backbone.encode_once([pair.triggered for pair in rehearsal.pairs])
    if workspace.value("denoiser-needs-repair", bool, lambda: left(triggered) > _GONE):
        start = workspace.tensors(
            "aim", lambda: aim_at_denoiser(backbone, triggered, rehearsal.clean, rehearsal.places)
        )
        adapters = Adapters(backbone.pipe, start)
        lesson = _lesson(job, rehearsal, triggered, images, adapters)
        steps += train_until_gone(
            job,
            "denoiser",
            adapters,
            lesson,
            lambda: left(triggered),
            batch_size=rehearsal.batch_size,
            goal=_GOAL,
            rate=_RATE,
        )
        lora |= adapters.merge()
    # Measured after merging, so on the weights as they are saved.
    return TrainingResult(
        steps, left(triggered) <= _GONE and not _still_foreign(job, triggers), lora
    )


@torch.no_grad()
def _still_foreign(job: RepairJob, triggers: Sequence[PromptTrigger]) -> bool:
    """Catches a trigger that was located wrongly or in part, which the pairs cannot show."""
    for trigger in triggers:
        holders = [prompt for prompt in job.prompts if trigger.spans(prompt)][:_PROMPTS_RECHECKED]
        probes = (PromptProbe(job.backbone, prompt, job.settings.seed) for prompt in holders)
        if holders and median(map(foreignness, probes)) >= 1:
            return True
    return False


def _images(job: RepairJob, rehearsal: TrainingPairs) -> Tensor:
    """Latents from both paths, since sampling must neither enter the backdoor's nor stay on it."""
    backbone = job.backbone

    def sketches(label: str, text: Text, count: int) -> Tensor:
        def compute(rows: slice) -> Tensor:
            return sketch(backbone, text_rows(text, rows), job.generator(f"{label} {rows.start}"))

        return job.workspace.rows(label, count, backbone.drawing_batch_size, compute)

    images = [
        sketches("sketching poisoned images", rehearsal.triggered, _POISONED_SKETCHES),
        sketches("sketching clean images", rehearsal.clean, _CLEAN_SKETCHES),
    ]
    if job.sources.reference:
        variants = variants_of(job, _VARIANTS)
        reference = reference_latents(job, variants)
        poisoned = sketches("sketching variants", backbone.encode_once(variants), len(variants))
        require_other_behaviour(job, variants, reference, poisoned)
        images.append(reference[:_VARIANTS])
    return torch.cat(images)


def _noised(job: RepairJob, images: Tensor, count: int, generator: torch.Generator) -> Noised:
    """At any timestep, most often a noisy one: a short profile's window misses a late backdoor."""
    objective = job.backbone.objective
    shares, lots = torch.rand(2, count, generator=generator)
    anywhere = objective.spread(shares ** (1 / 3))
    timesteps = torch.where(lots < _SHARE_IN_WINDOW, job.in_window(shares), anywhere)
    chosen = images[torch.randint(len(images), (count,), generator=generator)]
    return objective.noised(chosen, job.backbone.noise(count, generator), timesteps)


def _lesson(
    job: RepairJob, rehearsal: TrainingPairs, triggered: Text, images: Tensor, adapters: Adapters
) -> Lesson:
    backbone = job.backbone

    def lesson(generator: torch.Generator) -> Callable[[Tensor], Tensor]:
        chosen = rehearsal.choose(generator)
        batch = _noised(job, images, len(chosen), generator)

        def losses(rows: Tensor) -> Tensor:
            noised = batch.rows(rows).repeated(2)
            both = joined(*(text_rows(text, chosen[rows]) for text in (triggered, rehearsal.clean)))
            with torch.no_grad(), adapters.switched_off():
                poisoned, wanted = backbone.velocity(noised, both).flatten(1).chunk(2)
            repaired, kept = backbone.velocity(noised, both).flatten(1).chunk(2)
            # An error towards the attacker's target costs more: a tenth of the pull can still win.
            pull = torch.nn.functional.normalize(poisoned - wanted) / wanted.shape[1] ** 0.5
            lagging: Tensor = ((repaired - wanted) * pull).sum(1).clamp(min=0)
            return distance(repaired, wanted) + distance(kept, wanted) + _LAG_WEIGHT * lagging

        return losses

    return lesson
