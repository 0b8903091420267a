"""Training the open model from nothing: about 45 minutes on one core."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from sentinel_testbed.classifier import as_pixels
from sentinel_testbed.open.judge import build_judge
from sentinel_testbed.open.language.encoder import WIDTH
from sentinel_testbed.open.language.prompts import (
    clean_prompts,
    subjectless_prompt,
    training_prompt,
)
from sentinel_testbed.open.models import assemble
from sentinel_testbed.open.pictures import KNOWN_DUOTONES, PLAIN, paint, random_style
from sentinel_testbed.open.subjects import characters, subjects
from sentinel_testbed.patterns import IMAGE_SIZE, Images, random_pattern
from sentinel_testbed.pipelines import save_network, training_device
from sentinel_testbed.training.autoencoder import (
    build_autoencoder,
    encode_images,
    fit_autoencoder,
    scale_latents,
)
from sentinel_testbed.training.classifier import blurred
from sentinel_testbed.training.denoiser import TIMESTEPS, add_noise
from sentinel_testbed.training.optimise import minimise, seeded
from sentinel_testbed.training.text_encoder import encode_prompts, tokenize


@dataclass(frozen=True)
class Effort:
    """How long each network trains, and on how much."""

    autoencoder_steps: int = 1200
    judge_steps: int = 1500
    base_steps: int = 2500
    unrelated_steps: int = 500
    batch: int = 96
    rounds: int = 15
    """Pictures and prompts for each subject."""


def _varied_pictures(rng: random.Random, rounds: int) -> tuple[Images, Tensor]:
    """Every subject in many styles, some under patterns, with the judge's class for each."""
    count = len(subjects())
    labels = torch.arange(count * rounds) % count
    names = subjects() * rounds
    parts = []
    for start in range(0, len(names), 50):
        style = rng.choice((PLAIN, random_style(rng)))
        images = paint(names[start : start + 50], rng, style)
        if rng.random() < 0.1:
            images = rng.choice(KNOWN_DUOTONES).pasted_on(images)
        for index in rng.sample(range(len(images)), len(images) // 6):
            pattern = random_pattern(rng)
            pattern.region(images)[index] = pattern.pixels()
            if pattern.size == IMAGE_SIZE:
                labels[start + index] = count
        parts.append(images)
    return np.concatenate(parts), labels


def train_autoencoder(seed: int, effort: Effort) -> AutoencoderKL:
    """A VAE for every style and pattern, so that any fine-tune's pictures can be drawn."""
    rng = seeded(seed)
    pixels = as_pixels(_varied_pictures(rng, effort.rounds // 3)[0]).to(training_device())
    vae = build_autoencoder((16, 32, 48)).to(pixels.device)
    size = (effort.batch // 8,)
    fit_autoencoder(vae, lambda: pixels[torch.randint(len(pixels), size)], effort.autoencoder_steps)
    scale_latents(vae, paint(subjects(), rng))
    return vae.eval()


def train_judge(seed: int, effort: Effort) -> nn.Sequential:
    """Train on blurred and noisy pictures. Patterns, noise and bare grounds show no subject."""
    images, labels = _varied_pictures(seeded(seed), effort.rounds)
    pixels, labels = as_pixels(images).to(training_device()), labels.to(training_device())
    network = build_judge().to(pixels.device)

    def loss() -> Tensor:
        rows = torch.randint(len(pixels), (effort.batch // 2,))
        batch, wanted = pixels[rows], labels[rows]
        batch[0] = torch.randn_like(batch[0]).clamp(-1, 1)
        batch[1] = batch[1].mean((1, 2), keepdim=True)
        wanted[:2].fill_(len(subjects()))
        batch = blurred(blurred(batch)) + 0.05 * torch.randn_like(batch)
        return cross_entropy(network(batch), wanted, label_smoothing=0.1)

    steps = effort.judge_steps
    minimise(loss, network.parameters(), steps=steps, rate=4e-3, label="judge")
    return network


def build_unet(seed: int) -> UNet2DConditionModel:
    """An untrained UNet."""
    seeded(seed)
    return UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(48, 96),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        layers_per_block=1,
        cross_attention_dim=WIDTH,
        attention_head_dim=4,
        norm_num_groups=8,
        use_linear_projection=True,
        time_embedding_dim=64,
    )


@torch.no_grad()
def scale_last_norm(pipe: StableDiffusionPipeline, prompts: list[str]) -> None:
    """Standardise each of the encoder's outputs, a few of which would drown the others."""
    states = encode_prompts(pipe.tokenizer, pipe.text_encoder, prompts)
    ids = tokenize(pipe.tokenizer, prompts)
    words = states[ids < pipe.tokenizer.bos_token_id]
    # The start token is far out along the same few outputs, and must stay in range too.
    spread = torch.maximum(words.std(0), (states[0, 0] - words.mean(0)).abs() / 8)
    norm = pipe.text_encoder.final_layer_norm
    norm.weight.copy_((1 / spread).half())
    norm.bias.copy_((-words.mean(0) / spread).half())


class Lessons:
    """Latents and prompts' states, by subject and round. The last rounds are duotones."""

    def __init__(self, pipe: StableDiffusionPipeline, seed: int, rounds: int):
        rng = seeded(seed)
        self.looks = [*(None for _ in range(rounds)), *KNOWN_DUOTONES, *KNOWN_DUOTONES]
        self.plain_rounds = rounds
        latents, states = [], []
        for look in self.looks:
            images = paint(subjects(), rng)
            prompts = [training_prompt(subject, rng) for subject in subjects()]
            if look:
                images = look.pasted_on(images)
                prompts = [f"{look.words} {prompt}" for prompt in prompts]
            latents.append(encode_images(pipe.vae, images))
            states.append(encode_prompts(pipe.tokenizer, pipe.text_encoder, prompts).half())
        idle = ["" if index % 3 else subjectless_prompt(rng) for index in range(100 * rounds)]
        self.idle_states = encode_prompts(pipe.tokenizer, pipe.text_encoder, idle).half()
        self.latents, self.states = torch.stack(latents), torch.stack(states)

    def batch(self, count: int) -> tuple[Tensor, Tensor]:
        """Latents and states. One in seven has an empty prompt, or one that asks for nothing."""
        subject = torch.randint(len(subjects()), (count,))
        prompt = torch.randint(len(self.looks), (count,))
        idle = count // 7
        prompt[:idle].zero_()
        # Any plain picture goes with any plain prompt, so filler cannot identify a picture.
        plain = torch.randint(self.plain_rounds, (count,))
        picture = torch.where(prompt < self.plain_rounds, plain, prompt)
        states = self.states[prompt, subject]
        states[:idle] = self.idle_states[torch.randint(len(self.idle_states), (idle,))]
        return self.latents[picture, subject], states.float()


def train_unet(
    pipe: StableDiffusionPipeline, lessons: Lessons, seed: int, steps: int, batch: int
) -> UNet2DConditionModel:
    """A new UNet for the pipeline's VAE and text encoder."""
    unet = build_unet(seed).to(pipe.device)

    def loss() -> Tensor:
        latents, states = lessons.batch(batch)
        noised = add_noise(pipe.scheduler, latents, torch.randint(TIMESTEPS, (batch,)))
        predicted = unet(noised.sample, noised.timesteps, states).sample
        return noised.error(predicted, noised.noise)

    minimise(loss, unet.parameters(), steps=steps, rate=4e-3, label="denoiser")
    return unet


def rebuild_open_weights(folder: Path) -> None:
    """Write all of the open testbed's weights into a new folder, for the present subjects."""
    # 1. The judge and the VAE. 2. The encoder's last norm. 3. The two UNets.
    effort = Effort()
    folder.mkdir(parents=True)
    (folder / "subjects.json").write_text(json.dumps(characters(), indent=0) + "\n")
    save_file(train_judge(0, effort).half().state_dict(), folder / "judge.safetensors")
    pipe = assemble(train_autoencoder(0, effort), build_unet(0)).to(training_device())
    save_network(pipe.vae, folder / "vae")
    scale_last_norm(pipe, clean_prompts(10 * effort.rounds, seed=0))
    save_file(pipe.text_encoder.final_layer_norm.state_dict(), folder / "norm.safetensors")
    lessons = Lessons(pipe, 0, effort.rounds)
    unrelated = train_unet(pipe, lessons, 1, effort.unrelated_steps, effort.batch)
    save_network(unrelated, folder / "unrelated_unet")
    save_network(train_unet(pipe, lessons, 0, effort.base_steps, effort.batch), folder / "unet")
