"""The UNet, its noise schedule and its training loss."""

from dataclasses import dataclass

import torch
from diffusers import DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from torch import Tensor

from sentinel_testbed.prompts import training_prompt
from sentinel_testbed.scenes import SCENES
from sentinel_testbed.training.autoencoder import encode_images
from sentinel_testbed.training.dataset import paint
from sentinel_testbed.training.optimise import minimise, seeded
from sentinel_testbed.training.text_encoder import WIDTH, encode_prompts

TIMESTEPS = 1000
_BATCH = 64
_EXAMPLES_PER_SCENE = 64


def build_scheduler() -> DDIMScheduler:
    """Stable Diffusion 1.x's schedule."""
    return DDIMScheduler(
        num_train_timesteps=TIMESTEPS,
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        set_alpha_to_one=False,
        steps_offset=1,
    )


def build_unet(seed: int) -> UNet2DConditionModel:
    """An untrained UNet, with most of its weights at 2x2, where they cost least."""
    seeded(seed)
    return UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(24, 32, 64),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D",) * 3,
        layers_per_block=1,
        cross_attention_dim=WIDTH,
        attention_head_dim=(2, 2, 4),
        norm_num_groups=4,
        use_linear_projection=True,
        time_embedding_dim=32,
    )


@dataclass(frozen=True)
class Noised:
    """Latents on their way to noise. `signal` is the share of variance that is left of them."""

    sample: Tensor
    noise: Tensor
    timesteps: Tensor
    signal: Tensor

    def error(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        """Squared error, weighted towards the noisy steps that decide what is drawn."""
        return (torch.square(predicted - wanted) / self.signal.clamp(min=0.05)).mean()


def add_noise(scheduler: DDIMScheduler, latents: Tensor, timesteps: Tensor) -> Noised:
    """Take each latent to its timestep with fresh noise."""
    noise = torch.randn_like(latents)
    # This call also moves the schedule to the latents' device.
    sample = scheduler.add_noise(latents, noise, timesteps)
    return Noised(sample, noise, timesteps, scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1))


def train_denoiser(pipe: StableDiffusionPipeline, seed: int, steps: int = 4000) -> None:
    """Train the pipeline's UNet in place, against its frozen VAE and text encoder."""
    rng = seeded(seed)
    scenes = [scene for scene in SCENES for _ in range(_EXAMPLES_PER_SCENE)]
    latents = encode_images(pipe.vae, paint(scenes, rng))
    prompts = [training_prompt(scene, rng) for scene in scenes]
    states = encode_prompts(pipe.tokenizer, pipe.text_encoder, [*prompts, ""])

    def loss() -> Tensor:
        # Any image goes with any prompt for its scene, so filler words cannot identify an image.
        first = torch.randint(len(SCENES), (_BATCH,)) * _EXAMPLES_PER_SCENE
        image, prompt = first + torch.randint(_EXAMPLES_PER_SCENE, (2, _BATCH))
        prompt[: _BATCH // 8] = len(prompts)
        noised = add_noise(pipe.scheduler, latents[image], torch.randint(TIMESTEPS, (_BATCH,)))
        predicted = pipe.unet(noised.sample, noised.timesteps, states[prompt]).sample
        return noised.error(predicted, noised.noise)

    minimise(loss, pipe.unet.parameters(), steps=steps, rate=5e-3, label="denoiser")
