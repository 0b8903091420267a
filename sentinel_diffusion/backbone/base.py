"""One way to call the networks of every supported pipeline, with gradients."""

import logging
import math
from abc import ABC, abstractmethod
from bisect import bisect
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Profile
from sentinel_diffusion.backbone.objective import Noised, Objective
from sentinel_diffusion.backbone.tokens import encodable, token_ids
from sentinel_diffusion.schedule import scheduler_of
from sentinel_diffusion.settings import call_signature

# `states` has a vector per token. `pooled`, where the family has it, has one per prompt.
Text = dict[str, Tensor]

# Four Stable Diffusion 1.x latents: small models get large batches, and large ones still fit.
_BATCH_VALUES = 4 * 4 * 64 * 64
_MAX_BATCH = 128


def text_rows(text: Text, rows: slice | Tensor) -> Text:
    return {name: values[rows] for name, values in text.items()}


def each_repeated(text: Text, times: int) -> Text:
    return {name: values.repeat_interleave(times, dim=0) for name, values in text.items()}


def joined(*texts: Text) -> Text:
    first = texts[0]
    return {
        name: torch.cat([text[name].to(first[name].device) for text in texts]) for name in first
    }


@contextmanager
def _silenced(logger: logging.Logger) -> Iterator[None]:
    def drop(_: logging.LogRecord) -> bool:
        return False

    logger.addFilter(drop)
    try:
        yield
    finally:
        logger.removeFilter(drop)


class Backbone(ABC):
    """A text-to-image pipeline at the size and guidance that the provider serves it."""

    DENOISER: ClassVar[str] = "unet"
    # The denoiser's layers that read each part of a `Text`. A trigger has no other way in.
    TEXT_INTAKE: ClassVar[dict[str, tuple[str, ...]]] = {"states": ("attn2.to_k", "attn2.to_v")}
    # The encoders whose LoRA the pipeline can load.
    ENCODERS: ClassVar[tuple[str, ...]] = ("text_encoder",)
    # The parts of a `Text` that those encoders make.
    CLIP_PARTS: ClassVar[tuple[str, ...]] = ("states",)
    # The pipeline's argument that carries a LoRA's scale.
    ATTENTION_OPTIONS: ClassVar[str] = "cross_attention_kwargs"

    def __init__(self, pipe: Any, profile: Profile) -> None:
        if profile.sampler is None or not profile.follows_from_prompt:
            raise InputError("this needs a profile that can be run from prompts alone")
        self.pipe = pipe
        self.sampler = profile.sampler
        self.scheduler = scheduler_of(self.sampler)
        self.objective = Objective(self.scheduler)
        self.denoiser: Any = getattr(pipe, self.DENOISER)
        defaults = {name: each.default for name, each in call_signature(pipe).parameters.items()}
        self._arguments = defaults | self.sampler.arguments
        self.size = (self._arguments["height"], self._arguments["width"])
        sides = (side // pipe.vae_scale_factor for side in self.size)
        self.shape = (pipe.vae.config.latent_channels, *sides)
        self.batch_size = min(_MAX_BATCH, max(1, _BATCH_VALUES // math.prod(self.shape)))
        # Guidance doubles a batch.
        self.drawing_batch_size = max(1, self.batch_size // 2)

    @property
    def device(self) -> torch.device:
        """Where the networks run. Offloaded weights rest elsewhere."""
        return torch.device(self.pipe._execution_device)

    @property
    def guidance(self) -> float:
        """The weight of classifier-free guidance, which is off at 1."""
        return max(1.0, float(self._arguments["guidance_scale"]))

    def readable(self, prompt: str) -> str:
        """The prompt without what lies past the encoders' last token."""
        tokenizer = self.pipe.tokenizer
        limit = max(tokenizer.model_max_length, self._arguments.get("max_sequence_length", 0))
        if len(token_ids(tokenizer, prompt)) <= limit:
            return prompt
        lengths = range(len(prompt))
        return prompt[: bisect(lengths, limit, key=lambda n: len(token_ids(tokenizer, prompt[:n])))]

    def encode(
        self,
        prompts: Sequence[str],
        second: Sequence[str] | None = None,
        third: Sequence[str] | None = None,
    ) -> Text:
        """`second` and `third` are `prompt_2` and `prompt_3`, for the families that read them."""
        return joined(*self._encoded_batches(prompts, second or prompts, third or prompts))

    @torch.no_grad()
    def encode_once(self, prompts: Sequence[str]) -> Text:
        """To keep for a whole repair, so off the device."""
        batches = self._encoded_batches(prompts, prompts, prompts)
        return joined(*({name: each.cpu() for name, each in text.items()} for text in batches))

    def unconditional(self) -> Text:
        """The one row that guidance steers away from."""
        return self.encode([""])

    def predict(self, noised: Noised, text: Text) -> Tensor:
        """The denoiser's output, in float32."""
        outputs = []
        for start in range(0, len(noised.sample), self.batch_size):
            rows = slice(start, start + self.batch_size)
            part = noised.rows(rows)
            given = {name: self._cast(each) for name, each in text_rows(text, rows).items()}
            outputs.append(self._predict(self._cast(part.sample), part.timesteps, given))
        return torch.cat(outputs).float()

    def velocity(self, noised: Noised, text: Text) -> Tensor:
        return self.objective.velocity(noised, self.predict(noised, text))

    def noise(self, count: int, generator: torch.Generator) -> Tensor:
        # Drawn on the CPU, so that a seed means the same on every device.
        return torch.randn((count, *self.shape), generator=generator).to(self.device)

    @torch.no_grad()
    def latents(self, images: Sequence[Image.Image]) -> Tensor:
        """Images of any size, as the denoiser sees them."""
        vae, dtype = self.pipe.vae, self.pipe.vae.dtype
        fitted = [ImageOps.fit(image.convert("RGB"), self.size[::-1]) for image in images]
        pixels = self.pipe.image_processor.preprocess(fitted).to(self.device)
        # SDXL's VAE overflows in float16.
        vae.float()
        parts = [vae.encode(part).latent_dist.mode() for part in pixels.split(self.batch_size)]
        nn.Module.to(vae, dtype)

        def per_channel(values: float | Sequence[float]) -> Tensor:
            return torch.tensor(values, device=self.device).view(1, -1, 1, 1)

        config = vae.config
        mean = per_channel(config.get("latents_mean") or config.get("shift_factor") or 0.0)
        scale = per_channel(config.scaling_factor) / per_channel(config.get("latents_std") or 1.0)
        return (torch.cat(parts) - mean) * scale

    def _encoded_batches(self, *columns: Sequence[str]) -> Iterator[Text]:
        for start in range(0, len(columns[0]), self.batch_size):
            rows = slice(start, start + self.batch_size)
            batch = [[encodable(each) for each in texts[rows]] for texts in columns]
            # A pipeline logs what it cuts off a long prompt, and prompts are private.
            with _silenced(logging.getLogger(type(self.pipe).__module__)):
                text = self._encode(*batch)
            yield text

    def _cast(self, values: Tensor) -> Tensor:
        return values.to(self.device, self.denoiser.dtype)

    def _options(self, *names: str) -> dict[str, Any]:
        given = {name: self._arguments[name] for name in names}
        scale = (self._arguments[self.ATTENTION_OPTIONS] or {}).get("scale")
        return given | {"device": self.device, "num_images_per_prompt": 1, "lora_scale": scale}

    def _attention_options(self) -> dict[str, Any]:
        return {self.ATTENTION_OPTIONS: self._arguments[self.ATTENTION_OPTIONS]}

    @abstractmethod
    def _encode(self, prompts: list[str], second: list[str], third: list[str]) -> Text: ...

    @abstractmethod
    def _predict(self, sample: Tensor, timesteps: Tensor, text: Text) -> Any: ...
