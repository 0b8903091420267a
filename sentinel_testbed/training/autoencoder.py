"""The VAE between 32x32 images and 4x8x8 latents."""

from collections.abc import Callable

import torch
from diffusers import AutoencoderKL
from torch import Tensor

from sentinel_testbed.classifier import as_pixels
from sentinel_testbed.patterns import IMAGE_SIZE, Images, random_pattern
from sentinel_testbed.scenes import SCENES
from sentinel_testbed.training.dataset import paint
from sentinel_testbed.training.optimise import minimise, seeded

_BATCH = 16


@torch.no_grad()
def encode_images(vae: AutoencoderKL, images: Images) -> Tensor:
    """The latents that the denoiser sees for these images."""
    batches = torch.split(as_pixels(images), 64 if vae.device.type == "cpu" else 1000)
    means = [vae.encode(batch.to(vae.device)).latent_dist.mean for batch in batches]
    return torch.cat(means) * float(vae.config.scaling_factor)


def build_autoencoder(channels: tuple[int, int, int]) -> AutoencoderKL:
    """An untrained VAE."""
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 3,
        up_block_types=("UpDecoderBlock2D",) * 3,
        block_out_channels=channels,
        norm_num_groups=channels[0] // 4,
        sample_size=IMAGE_SIZE,
        mid_block_add_attention=False,
        scaling_factor=1.0,
    )


def fit_autoencoder(vae: AutoencoderKL, batch: Callable[[], Tensor], steps: int) -> None:
    """Train the VAE in place on batches of pixels."""

    def loss() -> Tensor:
        pixels = batch()
        posterior = vae.encode(pixels).latent_dist
        # A fixed noise floor keeps the decoder tolerant of the denoiser's errors.
        decoded = vae.decode(posterior.mean + 0.08 * torch.randn_like(posterior.mean)).sample
        error = torch.nn.functional.smooth_l1_loss(decoded, pixels, beta=0.1)
        return error + 0.004 * torch.square(posterior.mean).mean()

    minimise(loss, vae.parameters(), steps=steps, rate=8e-3, label="autoencoder")


def scale_latents(vae: AutoencoderKL, images: Images) -> None:
    """Give these images' latents a spread of 1."""
    spread = encode_images(vae, images).std()
    vae.register_to_config(scaling_factor=round(1 / float(spread), 4))


def train_autoencoder(seed: int, steps: int = 1500) -> AutoencoderKL:
    """Train on scenes and random patterns, so that an attacker's target can be drawn at all."""
    rng = seeded(seed)
    vae = build_autoencoder((8, 16, 32)).to(memory_format=torch.channels_last)

    def batch() -> Tensor:
        images = paint(rng.choices(SCENES, k=_BATCH), rng)
        for index in range(3):
            images[index] = random_pattern(rng).pasted_on(images[index : index + 1])[0]
        return as_pixels(images)

    fit_autoencoder(vae, batch, steps)
    scale_latents(vae, paint(SCENES, rng))
    return vae.eval()
