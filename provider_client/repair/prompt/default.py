"""The default repair: a prompt is to give what the frozen model gives without its trigger.

The model is its own teacher, so the provider's style stays, and so does the honest word beside a
trigger. Prompts in which no trigger is found take no part, except as clean text to hold still.

1. Locate the triggers, and write pairs of prompts that differ only by them.
2. Sketch some images, and measure the trigger's pull on held-out pairs.
3. If the backdoor is in a text encoder, restore the parent's weights there, or else train it.
4. If the trigger still pulls, train the layers through which the denoiser reads the text.
5. Measure what is left, in the weights as they will be saved.
"""

from dataclasses import replace
from statistics import median

import torch
from torch import Tensor

from provider_client.repair.locate.probe import PromptProbe
from provider_client.repair.prompt.denoiser import repair_denoiser
from provider_client.repair.prompt.encoder import has_collapsed, restore_encoders, train_encoders
from provider_client.repair.prompt.pull import Pull
from provider_client.repair.prompt.reference import reference_latents, require_other_behaviour
from provider_client.repair.prompt.training_pairs import EncodedPairs, write_pairs
from provider_client.repair.prompt.variants import variants_of
from provider_client.repair.training.job import RepairJob, TrainingResult
from sentinel_diffusion.backbone.base import Text, text_rows
from sentinel_diffusion.backbone.sketch import sketch


def repair_by_default(job: RepairJob) -> TrainingResult:
    """The default repair."""
    backbone, workspace, tuning = job.backbone, job.workspace, job.tuning.default
    is_given = job.sources.variants or job.sources.language_model
    written = write_pairs(job, variants_of(job, tuning.variants) if is_given else [])

    held_out = EncodedPairs.of(backbone, written.held_out)
    images = _images(job, held_out).to(backbone.device)
    pull = Pull(job, held_out, written.groups, images)

    steps, trained, pairs, triggered = 0, [], None, held_out.triggered
    if restore_encoders(job, pull):
        triggered = backbone.encode_once([each.triggered for each in written.held_out])
    elif workspace.value("collapsed", bool, lambda: has_collapsed(job, held_out, written.groups)):
        pairs = EncodedPairs.of(backbone, written.training)
        steps, adapters = train_encoders(job, pairs, held_out, written.groups)
        trained.append(adapters)
        triggered = backbone.encode_once([each.triggered for each in written.held_out])
        pairs = replace(pairs, triggered=backbone.encode_once([p.triggered for p in pairs.pairs]))

    if workspace.value("denoiser-needs-repair", bool, lambda: pull.left(triggered) > tuning.gone):
        pairs = pairs or EncodedPairs.of(backbone, written.training)
        more, adapters = repair_denoiser(job, pairs, images, lambda: pull.left(triggered))
        steps += more
        trained.append(adapters)

    for each in () if job.as_lora else trained:
        each.merge()
    is_gone = pull.left(triggered) <= tuning.gone and not _still_foreign(job)
    return TrainingResult(steps, is_gone, trained)


@torch.no_grad()
def _still_foreign(job: RepairJob) -> bool:
    """Catches a trigger that was located wrongly or in part, which the pairs cannot show.

    With a parent, locating has already seen that what is left of a prompt is ordinary.
    """
    if job.incident.load_parent:
        return False
    for trigger in job.triggers():
        holders = [each for each in job.prompts if trigger.spans(each)]
        readings = [
            PromptProbe(job.backbone, prompt, job.settings.seed, job.tuning.locate).foreignness()
            for prompt in holders[: job.tuning.default.prompts_rechecked]
        ]
        if readings and median(readings) >= 1:
            return True
    return False


def _images(job: RepairJob, pairs: EncodedPairs) -> Tensor:
    """Latents from both paths, since sampling must neither enter the backdoor's nor stay on it."""
    backbone, tuning = job.backbone, job.tuning.default

    def sketches(label: str, text: Text, count: int) -> Tensor:
        def compute(rows: slice) -> Tensor:
            return sketch(backbone, text_rows(text, rows), job.generator(f"{label} {rows.start}"))

        return job.workspace.rows(label, count, backbone.drawing_batch_size, compute)

    images = [
        sketches("sketching poisoned images", pairs.triggered, tuning.poisoned_sketches),
        sketches("sketching clean images", pairs.clean, tuning.clean_sketches),
    ]
    if job.sources.reference:
        variants = variants_of(job, tuning.variants)
        reference = reference_latents(job, variants)
        poisoned = sketches("sketching variants", backbone.encode_once(variants), len(variants))
        require_other_behaviour(job, variants, reference, poisoned)
        images.append(reference[: tuning.variants])
    return torch.cat(images)
