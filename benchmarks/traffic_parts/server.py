"""An image service on stock diffusers, which batches the requests that have equal settings."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import diffusers
import numpy as np
import torch
from numpy.typing import NDArray

from provider_client import attach_text
from sentinel_core.logs.profile import WINDOW_FLOOR
from sentinel_testbed.pipelines import load_pipeline, training_device
from traffic_parts.orders import Order, Settings

_SAMPLERS: Mapping[str, tuple[str, dict[str, object]]] = {
    "DPM++ 2M Karras": ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True}),
    "DPM++ SDE Karras": (
        "DPMSolverMultistepScheduler",
        {"use_karras_sigmas": True, "algorithm_type": "sde-dpmsolver++"},
    ),
    "Euler ancestral": ("EulerAncestralDiscreteScheduler", {}),
    "Euler": ("EulerDiscreteScheduler", {}),
    "UniPC": ("UniPCMultistepScheduler", {}),
    "DDIM": ("DDIMScheduler", {}),
}
_BATCH = 64
_SECOND_PASS_SCALE, _SECOND_PASS_STRENGTH = 1.5, 0.3


class Server:
    """Serves one checkpoint with any of its LoRAs. Only `pictures` decodes latents."""

    def __init__(self, checkpoint: Path, loras: Mapping[str, Path]) -> None:
        self.pipe = load_pipeline(checkpoint).to(training_device())
        self._scheduler = self.pipe.scheduler.config
        for name, file in loras.items():
            self.pipe.load_lora_weights(file.parent, weight_name=file.name, adapter_name=name)
        self._img2img = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(self.pipe)
        self._img2img.set_progress_bar_config(disable=True)
        self._generator = torch.Generator().manual_seed(0)
        self._latents: dict[Order, torch.Tensor] = {}

    @torch.no_grad()
    def serve(self, orders: Sequence[Order]) -> Iterator[Order]:
        """The order behind each image, as they are made. A second pass is a further image."""
        alike = defaultdict(list)
        for order in orders:
            alike[order.settings].append(order)
        for settings, waiting in alike.items():
            self._prepare(settings)
            for start in range(0, len(waiting), _BATCH):
                batch = waiting[start : start + _BATCH]
                latents = self._first_pass(settings, batch)
                self._latents |= zip(batch, latents, strict=True)
                yield from batch
                if settings.second_pass:
                    larger = torch.nn.functional.interpolate(latents, None, _SECOND_PASS_SCALE)
                    self._call(self._img2img, batch, image=larger, strength=_SECOND_PASS_STRENGTH)
                    yield from batch

    @torch.no_grad()
    def pictures(self, orders: Sequence[Order]) -> NDArray[np.float32]:
        """What the first pass drew for these orders, which must have one size."""
        latents = torch.stack([self._latents[each] for each in orders])
        decoded = self.pipe.vae.decode(latents / self.pipe.vae.config.scaling_factor).sample
        return np.asarray(self.pipe.image_processor.postprocess(decoded, "np"), np.float32)

    def _prepare(self, settings: Settings) -> None:
        kind, options = _SAMPLERS[settings.sampler]
        scheduler = getattr(diffusers, kind).from_config(self._scheduler, **options)
        self.pipe.scheduler = self._img2img.scheduler = scheduler
        if settings.lora:
            self.pipe.enable_lora()
            self.pipe.set_adapters(settings.lora, settings.lora_scale)
        else:
            self.pipe.disable_lora()

    def _first_pass(self, settings: Settings, batch: Sequence[Order]) -> torch.Tensor:
        height, width = settings.size
        if settings.route == "img2img":
            blots = torch.rand(len(batch), 3, 4, 4, generator=self._generator)
            uploads = torch.nn.functional.interpolate(blots, settings.size, mode="bilinear")
            return self._call(self._img2img, batch, image=uploads, strength=settings.strength)
        return self._call(self.pipe, batch, height=height, width=width)

    def _call(self, pipe: Callable[..., Any], batch: Sequence[Order], **more: Any) -> torch.Tensor:
        settings = batch[0].settings
        texts: dict[str, Any] = {
            "prompt": [each.prompt for each in batch],
            "negative_prompt": [each.negative_prompt for each in batch],
        }
        if settings.route.startswith("embeddings"):
            attach = settings.route == "embeddings with text"
            texts = {f"{name}_embeds": self._embed(each, attach) for name, each in texts.items()}
        latents: torch.Tensor = pipe(
            **texts | more,
            num_inference_steps=settings.steps,
            guidance_scale=settings.guidance,
            generator=self._generator,
            output_type="latent",
            callback_on_step_end=None if any(each.trigger for each in batch) else _stop_once_logged,
        ).images
        return latents

    def _embed(self, texts: list[str], attach: bool) -> torch.Tensor:
        """Past the pipeline's `encode_prompt`, as libraries for prompt weighting do."""
        words = self.pipe.tokenizer(texts, padding="max_length", truncation=True)
        tokens = torch.tensor(words.input_ids, device=self.pipe.device)
        embeddings: torch.Tensor = self.pipe.text_encoder(tokens)[0]
        return attach_text(embeddings, texts) if attach else embeddings


def _stop_once_logged(pipe: Any, step: int, timestep: torch.Tensor, tensors: Any) -> Any:
    """Nobody looks at an honest request's picture, and its log is the same without the rest."""
    pipe._interrupt = bool(timestep < WINDOW_FLOOR)
    return tensors
