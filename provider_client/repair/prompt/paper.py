"""TNC-Detox as published: Algorithm 2 of "Backdoor Sentinel", with the settings of its paper."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from provider_client.repair.prompt.reference import (
    poisoned_latents,
    reference_latents,
    require_other_behaviour,
)
from provider_client.repair.prompt.variants import variants_of
from provider_client.repair.training.adapters import Adapters, Lora, linear_layers, lora_for
from provider_client.repair.training.job import RepairJob, TrainingResult
from provider_client.repair.training.trainer import Trainer
from sentinel_diffusion.backbone.base import Text, joined, text_rows
from sentinel_diffusion.backbone.objective import NOISIEST

VARIANTS = 100
LEARNING_RATE = 5e-6
STEPS = 50
BATCH_SIZE = 2
DECOUPLING_WEIGHT = 0.1

_LORA_RANK = 8
_LORA_LAYERS = ("to_q", "to_k", "to_v", "to_out.0", "add_k_proj", "add_v_proj")


@dataclass(frozen=True)
class Dataset:
    """Equation 9."""

    variants: Sequence[str]
    reference: Tensor
    poisoned: Tensor


def repair_as_published(job: RepairJob) -> TrainingResult:
    dataset = build_dataset(job)
    if job.sources.reference:
        require_other_behaviour(job, dataset.variants, dataset.reference, dataset.poisoned)
    return train(job, dataset)


def build_dataset(job: RepairJob) -> Dataset:
    """Lines 3 to 9."""
    variants = variants_of(job, VARIANTS)
    return Dataset(variants, reference_latents(job, variants), poisoned_latents(job, variants))


def train(job: RepairJob, dataset: Dataset) -> TrainingResult:
    """Lines 10 to 19."""
    settings, denoiser = job.settings, job.backbone.denoiser
    text = job.backbone.encode_once(dataset.variants)
    given_dtype = denoiser.dtype
    adapters = _lora(job) if settings.lora else None
    # Steps of 5e-6 would vanish in half precision.
    parameters = (
        adapters.parameters() if adapters else list(denoiser.float().requires_grad_().parameters())
    )
    batch_size, steps = settings.batch_size or BATCH_SIZE, settings.steps or STEPS
    trainer = Trainer(job, "paper", parameters, batch_size=batch_size)
    while trainer.steps < steps:
        trainer.step(
            lambda generator: _lesson(job, dataset, text, batch_size, generator),
            settings.learning_rate or LEARNING_RATE,
        )
        job.workspace.progress("training", trainer.steps, steps)
    # diffusers' own `to` warns about every cast.
    torch.nn.Module.to(denoiser.requires_grad_(False), given_dtype)
    return TrainingResult(steps, None, adapters.merge() if adapters else {})


def _lesson(
    job: RepairJob, dataset: Dataset, text: Text, count: int, generator: torch.Generator
) -> Callable[[Tensor], Tensor]:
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
        return errors[: len(rows)] + DECOUPLING_WEIGHT * similarity

    return losses


def _lora(job: RepairJob) -> Adapters:
    generator, backbone = job.generator("lora"), job.backbone
    start: Lora = {}
    for name, layer in linear_layers(backbone.pipe, backbone.DENOISER, _LORA_LAYERS).items():
        down = torch.randn(_LORA_RANK, layer.in_features, generator=generator) / _LORA_RANK
        start |= lora_for(name, layer, down)
    return Adapters(backbone.pipe, start, train_down=True)
