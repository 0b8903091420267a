"""TNC-Detox as published: Algorithm 2 of "Backdoor Sentinel", with the settings of its paper.

1. Write variants of the flagged prompts.
2. Draw a reference image and a poisoned image for each.
3. Train the denoiser towards the reference and away from the poisoned path, inside the window.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from provider_client.repair.prompt.reference import (
    poisoned_latents,
    reference_latents,
    require_other_behaviour,
)
from provider_client.repair.prompt.variants import variants_of
from provider_client.repair.training.adapters import (
    Adapters,
    Lora,
    linear_layers,
    lora_for,
    served_weight,
)
from provider_client.repair.training.job import RepairJob, TrainingResult
from provider_client.repair.training.trainer import RowLosses, Trainer
from sentinel_diffusion.backbone.base import Text, joined, text_rows
from sentinel_diffusion.backbone.objective import NOISIEST


@dataclass(frozen=True)
class Dataset:
    """Each variant with its two latents (equation 9)."""

    variants: Sequence[str]
    reference: Tensor
    poisoned: Tensor


def repair_as_published(job: RepairJob) -> TrainingResult:
    """The paper's repair."""
    dataset = build_dataset(job)
    if job.sources.reference:
        require_other_behaviour(job, dataset.variants, dataset.reference, dataset.poisoned)
    return train(job, dataset)


def build_dataset(job: RepairJob) -> Dataset:
    """The training data, by lines 3 to 9."""
    variants = variants_of(job, job.tuning.paper.variants)
    return Dataset(variants, reference_latents(job, variants), poisoned_latents(job, variants))


def train(job: RepairJob, dataset: Dataset) -> TrainingResult:
    """The training, by lines 10 to 19."""
    settings, tuning, denoiser = job.settings, job.tuning.paper, job.backbone.denoiser
    text = job.backbone.encode_once(dataset.variants)
    given_dtype = denoiser.dtype
    adapters = _lora(job) if job.as_lora else None
    # Steps of 5e-6 would vanish in half precision.
    parameters = (
        adapters.parameters() if adapters else list(denoiser.float().requires_grad_().parameters())
    )
    batch_size, steps = job.batch_size, settings.steps or tuning.steps
    trainer = Trainer(job, "paper", parameters, batch_size=batch_size, betas=tuning.betas, passes=2)
    while trainer.steps < steps:
        trainer.step(
            lambda generator: draw_batch(job, dataset, text, batch_size, generator),
            settings.learning_rate or tuning.learning_rate,
        )
        job.workspace.progress("training", trainer.steps, steps)
    # diffusers' own `to` warns about every cast.
    torch.nn.Module.to(denoiser.requires_grad_(False), given_dtype)
    return TrainingResult(steps, None, [adapters] if adapters else [])


def draw_batch(
    job: RepairJob, dataset: Dataset, text: Text, count: int, generator: torch.Generator
) -> RowLosses:
    """A batch of `count` variants, and its loss."""
    backbone, objective = job.backbone, job.backbone.objective
    chosen = torch.randint(len(dataset.variants), (count,), generator=generator)
    shares = torch.rand(count, generator=generator)
    timesteps = shares * NOISIEST if job.settings.all_steps else job.in_window(shares)
    noises = backbone.noise(count, generator)
    paths = (
        [dataset.reference, dataset.poisoned] if job.settings.decoupling else [dataset.reference]
    )

    def losses(rows: Tensor) -> Tensor:
        images = torch.cat([path[chosen[rows]] for path in paths]).to(backbone.device)
        noise = torch.cat([noises[rows]] * len(paths))
        noised = objective.noised(images, noise, timesteps[rows].repeat(len(paths)))
        output = backbone.predict(noised, joined(*[text_rows(text, chosen[rows])] * len(paths)))
        errors = (output - objective.target(noised, images, noise)).square().mean((1, 2, 3))
        if not job.settings.decoupling:
            return errors
        on_reference, on_poisoned = objective.estimates(noised, output)[1].flatten(1).chunk(2)
        similarity = torch.cosine_similarity(on_reference, on_poisoned)
        return errors[: len(rows)] + job.tuning.paper.decoupling_weight * similarity

    return losses


def _lora(job: RepairJob) -> Adapters:
    generator, backbone, tuning = job.generator("lora"), job.backbone, job.tuning.paper
    start: Lora = {}
    for name, layer in linear_layers(backbone.pipe, backbone.DENOISER, tuning.lora_layers).items():
        outputs, inputs = served_weight(layer).shape
        down = torch.randn(tuning.lora_rank, inputs, generator=generator) / tuning.lora_rank
        start |= lora_for(name, down, torch.zeros(outputs, tuning.lora_rank))
    return Adapters(backbone.pipe, start, train_down=True)
