"""One view of every kind of denoiser: the noise that it sees in a sample."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sentinel_core.encoding import encode, sha256
from sentinel_core.errors import InputError, SentinelError
from sentinel_diffusion.settings import changed_config, sides

MAX_VALUES = 3 * 256 * 256

_PREDICTION_TYPES = ("epsilon", "v_prediction", "sample")
_SCHEDULE_PROBES = (0.0, 0.5, 1.0)


class UnsupportedError(InputError):
    """The pipeline has no denoiser that can be run without knowing more about it."""


class NotFiniteError(SentinelError):
    """The denoiser, or its gradient, gave NaN or infinity."""


@dataclass(frozen=True)
class Level:
    """A noise level: sample = alpha * image + sigma * noise. Shaped to multiply a batch."""

    timestep: Tensor
    alpha: Tensor
    sigma: Tensor


def finite(values: Tensor) -> Tensor:
    """The values, unless one is NaN or infinite."""
    if not values.isfinite().all():
        raise NotFiniteError("the model gave values that are not finite")
    return values


class Denoiser:
    """A pipeline's UNet as a predictor of noise, in float32 on the CPU whatever the model's are."""

    def __init__(self, pipe: Any, shape: tuple[int, ...] | None = None) -> None:
        """`shape` is that of the noise as it is served. By default, the UNet's config gives it."""
        self._condition = _empty_condition(pipe)
        self.network, self._scheduler = pipe.unet, pipe.scheduler
        self.kind = _kind(self._scheduler)
        self.shape = _checked_shape(self.network, shape)
        self.has_pixels = not {"vae", "vqvae"} & set(pipe.components)
        self.evaluations = 0

    def architecture(self) -> str:
        """A digest that is equal for models that differ only in their weights and sampler."""
        level = self.level(torch.tensor(_SCHEDULE_PROBES))
        ratios = [f"{each:.3g}" for each in (level.alpha / level.sigma).flatten().tolist()]
        return sha256(encode([changed_config(self.network), self.shape, self.kind, ratios]))

    def level(self, depth: Tensor | float) -> Level:
        """The noise level at a `depth` from 0, a finished image, to 1, the starting noise."""
        depth, scheduler = torch.as_tensor(depth).view(-1, 1, 1, 1), self._scheduler
        if self.kind in _PREDICTION_TYPES:
            signals = scheduler.alphas_cumprod.float().cpu()
            timestep = (depth * (len(signals) - 1)).round().long()
            signal = signals[timestep].clamp(1e-8, 1 - 1e-8)
            return Level(timestep, signal.sqrt(), (1 - signal).sqrt())
        low, high = scheduler.config.sigma_min, scheduler.config.sigma_max
        sigma = low * (high / low) ** depth
        timestep = scheduler.precondition_noise(sigma) if self.kind == "edm" else sigma
        return Level(timestep, torch.ones_like(sigma), sigma)

    def noise_in(self, sample: Tensor, level: Level) -> Tensor:
        """The noise that the model predicts to be in this sample."""
        scheduler, alpha, sigma = self._scheduler, level.alpha, level.sigma
        if self.kind == "edm":
            output = self._run(scheduler.precondition_inputs(sample, sigma), level)
            image: Tensor = scheduler.precondition_outputs(sample, output, sigma)
            return (sample - image) / sigma
        output = self._run(sample, level)
        if self.kind == "score":
            return -sigma * output
        if self.kind == "v_prediction":
            return alpha * output + sigma * sample
        if self.kind == "sample":
            return (sample - alpha * output) / sigma
        return output

    def _run(self, sample: Tensor, level: Level) -> Tensor:
        network, count = self.network, len(sample)
        self.evaluations += count
        output: Tensor = network(
            sample.to(network.device, network.dtype),
            level.timestep.flatten().expand(count).to(network.device),
            *(each.expand(count, -1, -1) for each in self._condition),
            return_dict=False,
        )[0]
        # Further channels hold a learned variance.
        return finite(output[:, : self.shape[0]].to("cpu", torch.float32))


def _checked_shape(unet: Any, served: tuple[int, ...] | None) -> tuple[int, int, int]:
    config = unet.config
    size, channels = config.sample_size or 0, config.in_channels
    stated = (channels, *sides(size))
    shape = tuple(served or stated)
    if len(shape) != 3 or shape[0] != channels or not 0 < math.prod(shape) <= MAX_VALUES:
        raise UnsupportedError(f"cannot scan this UNet with noise of the shape {shape}")
    if config.out_channels not in (channels, 2 * channels):
        raise UnsupportedError("the UNet takes more than noise")
    # Pipelines without a prompt have no other size than the config's.
    if shape != stated and not hasattr(config, "cross_attention_dim"):
        raise UnsupportedError(f"this pipeline draws from noise of the shape {stated}, not {shape}")
    return channels, shape[1], shape[2]


def _kind(scheduler: Any) -> str:
    if hasattr(scheduler, "precondition_outputs"):
        return "edm"
    if type(scheduler).__name__ == "ScoreSdeVeScheduler":
        return "score"
    kind: str = scheduler.config.get("prediction_type", "epsilon")
    is_discrete = scheduler.config.get("timestep_type", "discrete") == "discrete"
    if kind not in _PREDICTION_TYPES or not is_discrete or not hasattr(scheduler, "alphas_cumprod"):
        raise UnsupportedError(f"cannot tell the noise levels of {type(scheduler).__name__}")
    return kind


def _empty_condition(pipe: Any) -> tuple[Tensor, ...]:
    """What the UNet takes after the timestep: nothing, or the empty prompt."""
    unet = getattr(pipe, "unet", None)
    name = type(getattr(unet, "_orig_mod", unet)).__name__
    if unet is None or name not in ("UNet2DModel", "UNet2DConditionModel"):
        raise UnsupportedError(f"{type(pipe).__name__} has no UNet for images")
    if unet.class_embedding is not None:
        raise UnsupportedError("the UNet needs a class label")
    if name == "UNet2DModel":
        return ()
    needs_more = unet.config.addition_embed_type or unet.config.encoder_hid_dim_type
    if needs_more or None in (getattr(pipe, each, None) for each in ("text_encoder", "tokenizer")):
        raise UnsupportedError("the UNet needs more than one text encoder's output")
    tokens = pipe.tokenizer("", padding="max_length", return_tensors="pt").input_ids
    with torch.no_grad():
        states = pipe.text_encoder(tokens.to(pipe.text_encoder.device))[0]
    return (states.to(unet.device, unet.dtype),)
