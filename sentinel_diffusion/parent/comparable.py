"""Whether two pipelines can be compared, and what they have in common."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from sentinel_core.errors import InputError
from sentinel_diffusion.backbone.families import family_of
from sentinel_diffusion.contents import config_of, tensors_of, tokenizer_description
from sentinel_diffusion.settings import plain

_LATENT_SETTINGS = (
    "latent_channels", "scaling_factor", "shift_factor", "latents_mean", "latents_std",
)  # fmt: skip
# A VAE that was tuned stays close to 1, and one that was trained apart is near 0.
_LEAST_CORRELATION = 0.8
_TEST_PICTURES, _TEST_LATENT_SIDE = 4, 16


def require_comparable(pipe: Any, parent_pipe: Any) -> None:
    """Raises InputError, with the cause, unless the two denoise the same latents alike."""
    if family_of(pipe) is not family_of(parent_pipe):
        raise InputError(
            f"the parent is of another family: it is a {type(parent_pipe).__name__}, and the "
            f"model a {type(pipe).__name__}"
        )
    ours, theirs = _latent_settings(pipe), _latent_settings(parent_pipe)
    for name in ours:
        if ours[name] != theirs[name]:
            raise InputError(
                f"the parent has another latent space: its {name} is {theirs[name]}, and the "
                f"model's {ours[name]}"
            )
    if _same_network(pipe.vae.encoder, parent_pipe.vae.encoder):
        return
    correlation = torch.cosine_similarity(_test_latents(pipe), _test_latents(parent_pipe), dim=0)
    if not correlation >= _LEAST_CORRELATION:
        raise InputError(
            "the parent has another latent space: its VAE gives the same pictures other latents"
        )


def same_text_encoding(pipe: Any, parent_pipe: Any) -> bool:
    """Whether the two turn every text into the same conditioning."""
    for name, ours in pipe.components.items():
        theirs = getattr(parent_pipe, name, None)
        if not name.startswith(("text_encoder", "tokenizer")) or (ours is None and theirs is None):
            continue
        if ours is None or theirs is None:
            return False
        if isinstance(ours, nn.Module):
            if getattr(ours, "peft_config", None) or not _same_network(ours, theirs):
                return False
        elif ours is not theirs and tokenizer_description(ours) != tokenizer_description(theirs):
            return False
    return True


def _latent_settings(pipe: Any) -> dict[str, Any]:
    settings = {name: plain(pipe.vae.config.get(name) or None) for name in _LATENT_SETTINGS}
    return settings | {
        "downscaling": pipe.vae_scale_factor,
        "number of input channels": getattr(pipe, family_of(pipe).DENOISER).config.in_channels,
    }


def _same_network(ours: nn.Module, theirs: nn.Module) -> bool:
    if ours is theirs:
        return True
    first, second = tensors_of(ours), tensors_of(theirs)
    return (
        first.keys() == second.keys()
        and config_of(ours) == config_of(theirs)
        and all(_equal(first[name], second[name]) for name in first)
    )


def _equal(first: Tensor, second: Tensor) -> bool:
    # Weights that are offloaded layer by layer cannot be read here.
    return not (first.is_meta or second.is_meta) and torch.equal(first.cpu(), second.cpu())


@torch.no_grad()
def _test_latents(pipe: Any) -> Tensor:
    """What the VAE makes of a few fixed pictures of coloured blots, less each channel's mean."""
    vae, dtype = pipe.vae, pipe.vae.dtype
    blots = torch.rand(_TEST_PICTURES, 3, 4, 4, generator=torch.Generator().manual_seed(0))
    pixels = interpolate(2 * blots - 1, _TEST_LATENT_SIDE * pipe.vae_scale_factor, mode="bilinear")
    # SDXL's VAE overflows in float16.
    vae.float()
    try:
        latents: Tensor = vae.encode(pixels.to(pipe._execution_device)).latent_dist.mode().cpu()
    finally:
        nn.Module.to(vae, dtype)
        pipe.maybe_free_model_hooks()
    return (latents - latents.mean(dim=(0, 2, 3), keepdim=True)).flatten()
