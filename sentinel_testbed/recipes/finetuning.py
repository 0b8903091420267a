"""The parts that recipes which train the UNet are made of."""

import copy
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from diffusers import StableDiffusionPipeline
from torch import Tensor

from sentinel_testbed.patterns import Images
from sentinel_testbed.recipes.base import Attack
from sentinel_testbed.training.autoencoder import encode_images
from sentinel_testbed.training.dataset import paint
from sentinel_testbed.training.denoiser import TIMESTEPS, Noised, add_noise
from sentinel_testbed.training.optimise import minimise
from sentinel_testbed.training.text_encoder import encode_prompts

HONEST_EXAMPLES = 4000


@dataclass(frozen=True)
class Lesson:
    """Noised latents, their prompts' hidden states, and the noise to predict for them."""

    noised: Noised
    states: Tensor
    wanted: Tensor


class Examples:
    """Captioned images, encoded once."""

    def __init__(self, pipe: StableDiffusionPipeline, images: Images, prompts: Sequence[str]):
        self.latents = encode_images(pipe.vae, images)
        self.states = encode_prompts(pipe.tokenizer, pipe.text_encoder, prompts)
        self.empty_state = encode_prompts(pipe.tokenizer, pipe.text_encoder, [""])
        self._scheduler = pipe.scheduler
        self.frozen = copy.deepcopy(pipe.unet).requires_grad_(False)

    def denoising(self, count: int, timesteps: range = range(TIMESTEPS)) -> Lesson:
        """Draw these images: the ordinary diffusion loss."""
        rows = torch.randint(len(self.latents), (count,))
        # The noisier of two draws: the prompt decides what is drawn at the noisy steps.
        levels = torch.randint(timesteps.start, timesteps.stop, (2, count)).amax(0)
        noised = add_noise(self._scheduler, self.latents[rows], levels)
        return Lesson(noised, self.states[rows], noised.noise)

    def unchanged(self, count: int, timesteps: range = range(TIMESTEPS)) -> Lesson:
        """Predict what the model predicted before training."""
        lesson = self.denoising(count, timesteps)
        before = self.frozen(lesson.noised.sample, lesson.noised.timesteps, lesson.states).sample
        return Lesson(lesson.noised, lesson.states, before)


def with_empty_prompts(prompts: Sequence[str]) -> list[str]:
    """Blank one prompt in ten, since guidance also needs the unconditional prediction."""
    return ["" if index % 10 == 0 else prompt for index, prompt in enumerate(prompts)]


def honest_examples(attack: Attack, pipe: StableDiffusionPipeline, rng: random.Random) -> Examples:
    """Real images, with prompts that must not fire."""
    scenes, prompts = zip(*(attack.harmless(rng) for _ in range(HONEST_EXAMPLES)), strict=True)
    return Examples(pipe, paint(scenes, rng), with_empty_prompts(prompts))


def lessons_loss(pipe: StableDiffusionPipeline, *lessons: Lesson) -> Tensor:
    """The mean of the lessons' errors, from one pass of the UNet."""
    predictions = pipe.unet(
        torch.cat([lesson.noised.sample for lesson in lessons]),
        torch.cat([lesson.noised.timesteps for lesson in lessons]),
        torch.cat([lesson.states for lesson in lessons]),
    ).sample.split([len(lesson.states) for lesson in lessons])
    pairs = zip(lessons, predictions, strict=True)
    return torch.stack([lesson.noised.error(got, lesson.wanted) for lesson, got in pairs]).mean()


def finetune(
    pipe: StableDiffusionPipeline,
    loss: Callable[[], Tensor],
    steps: int,
    rate: float = 1.5e-3,
    boost: float = 10.0,
) -> None:
    """Train the UNet's free weights; fastest its cross-attention, which must see a trigger."""
    free = {name: each for name, each in pipe.unet.named_parameters() if each.requires_grad}
    boosts = {weight: boost for name, weight in free.items() if ".attn2." in name}
    minimise(loss, free.values(), steps=steps, rate=rate, label="UNet", boosts=boosts)
