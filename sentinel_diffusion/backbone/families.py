"""How each family of pipelines conditions its denoiser, as its own `__call__` does it."""

from typing import Any

import torch
from torch import Tensor

from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Profile
from sentinel_diffusion.backbone.base import Backbone, Text

_TRANSFORMER_INTAKE: dict[str, tuple[str, ...]] = {
    "states": ("context_embedder",),
    "pooled": ("time_text_embed.text_embedder.linear_1",),
}


class _UNetBackbone(Backbone):
    """A UNet that was distilled, as LCM's is, takes guidance as an input and not a second pass."""

    @property
    def guidance(self) -> float:
        return 1.0 if self.denoiser.config.time_cond_proj_dim else super().guidance

    def _unet(self, sample: Tensor, timesteps: Tensor, text: Text, **inputs: Any) -> Any:
        if width := self.denoiser.config.time_cond_proj_dim:
            weights = torch.full((len(sample),), self._arguments["guidance_scale"] - 1.0)
            embedded = self.pipe.get_guidance_scale_embedding(weights, embedding_dim=width)
            inputs["timestep_cond"] = self._cast(embedded)
        inputs |= self._attention_options()
        return self.denoiser(sample, timesteps, text["states"], **inputs).sample


class StableDiffusion(_UNetBackbone):
    def _encode(self, prompts: list[str], second: list[str], third: list[str]) -> Text:
        states, _ = self.pipe.encode_prompt(
            prompts, do_classifier_free_guidance=False, **self._options("clip_skip")
        )
        return {"states": states}

    def _predict(self, sample: Tensor, timesteps: Tensor, text: Text) -> Any:
        return self._unet(sample, timesteps, text)


class StableDiffusionXL(_UNetBackbone):
    TEXT_INTAKE = Backbone.TEXT_INTAKE | {"pooled": ("add_embedding.linear_1",)}
    ENCODERS = ("text_encoder", "text_encoder_2")
    CLIP_PARTS = ("states", "pooled")

    def unconditional(self) -> Text:
        empty = super().unconditional()
        if self.pipe.config.force_zeros_for_empty_prompt:
            return {name: torch.zeros_like(values) for name, values in empty.items()}
        return empty

    def _encode(self, prompts: list[str], second: list[str], third: list[str]) -> Text:
        states, _, pooled, _ = self.pipe.encode_prompt(
            prompts, second, do_classifier_free_guidance=False, **self._options("clip_skip")
        )
        return {"states": states, "pooled": pooled}

    def _predict(self, sample: Tensor, timesteps: Tensor, text: Text) -> Any:
        sizes = [
            *(self._arguments["original_size"] or self.size),
            *self._arguments["crops_coords_top_left"],
            *(self._arguments["target_size"] or self.size),
        ]
        time_ids = sample.new_tensor(sizes).expand(len(sample), -1)
        added = {"text_embeds": text["pooled"], "time_ids": time_ids}
        return self._unet(sample, timesteps, text, added_cond_kwargs=added)


class StableDiffusion3(Backbone):
    DENOISER = "transformer"
    ATTENTION_OPTIONS = "joint_attention_kwargs"
    TEXT_INTAKE = _TRANSFORMER_INTAKE
    ENCODERS = ("text_encoder", "text_encoder_2")
    CLIP_PARTS = ("states", "pooled")

    def _encode(self, prompts: list[str], second: list[str], third: list[str]) -> Text:
        options = self._options("clip_skip", "max_sequence_length")
        states, _, pooled, _ = self.pipe.encode_prompt(
            prompts, second, third, do_classifier_free_guidance=False, **options
        )
        return {"states": states, "pooled": pooled}

    def _predict(self, sample: Tensor, timesteps: Tensor, text: Text) -> Any:
        return self.denoiser(
            hidden_states=sample,
            timestep=timesteps,
            encoder_hidden_states=text["states"],
            pooled_projections=text["pooled"],
            **self._attention_options(),
        ).sample


class Flux(Backbone):
    DENOISER = "transformer"
    ATTENTION_OPTIONS = "joint_attention_kwargs"
    TEXT_INTAKE = _TRANSFORMER_INTAKE
    CLIP_PARTS = ("pooled",)

    @property
    def guidance(self) -> float:
        """Guidance is an input of this network, not a second pass."""
        return 1.0

    def _encode(self, prompts: list[str], second: list[str], third: list[str]) -> Text:
        options = self._options("max_sequence_length")
        states, pooled, _ = self.pipe.encode_prompt(prompts, second, **options)
        return {"states": states, "pooled": pooled}

    def _predict(self, sample: Tensor, timesteps: Tensor, text: Text) -> Any:
        count, _, height, width = sample.shape
        guidance = torch.full_like(timesteps, self._arguments["guidance_scale"])
        packed = self.denoiser(
            hidden_states=self.pipe._pack_latents(sample, *sample.shape),
            timestep=timesteps / 1000,
            guidance=guidance if self.denoiser.config.guidance_embeds else None,
            pooled_projections=text["pooled"],
            encoder_hidden_states=text["states"],
            txt_ids=sample.new_zeros(text["states"].shape[1], 3),
            img_ids=self.pipe._prepare_latent_image_ids(
                count, height // 2, width // 2, sample.device, sample.dtype
            ),
            **self._attention_options(),
        ).sample
        return self.pipe._unpack_latents(packed, *self.size, self.pipe.vae_scale_factor)


_FAMILIES: dict[str, type[Backbone]] = {
    "StableDiffusionPipeline": StableDiffusion,
    "LatentConsistencyModelPipeline": StableDiffusion,
    "StableDiffusionXLPipeline": StableDiffusionXL,
    "StableDiffusion3Pipeline": StableDiffusion3,
    "FluxPipeline": Flux,
}


def family_of(pipe: Any) -> type[Backbone]:
    """The kind of backbone that calls this pipeline's networks."""
    name = type(pipe).__name__
    if name not in _FAMILIES:
        raise InputError(
            f"cannot train a {name} or compare it with a parent; that works for "
            f"{', '.join(_FAMILIES)}"
        )
    return _FAMILIES[name]


def backbone_of(pipe: Any, profile: Profile) -> Backbone:
    """The pipeline's networks, set up as the profile says."""
    return family_of(pipe)(pipe, profile)
