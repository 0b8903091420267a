"""The only classes that the enclave builds from what a provider sends. None comes with a model."""

from collections.abc import Collection
from typing import Any

import diffusers
import transformers

from sentinel_core.errors import InputError

PIPELINES = (
    "ConsistencyModelPipeline",
    "DDIMPipeline",
    "DDPMPipeline",
    "FluxPipeline",
    "StableDiffusion3Pipeline",
    "StableDiffusionPipeline",
    "StableDiffusionXLPipeline",
)
SCHEDULERS = (
    "DDIMScheduler",
    "DDPMScheduler",
    "DEISMultistepScheduler",
    "DPMSolverMultistepScheduler",
    "EDMEulerScheduler",
    "EulerAncestralDiscreteScheduler",
    "EulerDiscreteScheduler",
    "FlowMatchEulerDiscreteScheduler",
    "HeunDiscreteScheduler",
    "LCMScheduler",
    "PNDMScheduler",
    "UniPCMultistepScheduler",
)
DIFFUSERS_NETWORKS = (
    "AutoencoderKL",
    "FluxTransformer2DModel",
    "SD3Transformer2DModel",
    "UNet2DConditionModel",
    "UNet2DModel",
)
TRANSFORMERS_NETWORKS = (
    "BertModel",
    "CLIPTextModel",
    "CLIPTextModelWithProjection",
    "MPNetModel",
    "T5EncoderModel",
)
# They bear on no prediction, so their digests will do.
WITHHELD = ("image_encoder", "safety_checker")


def pipeline_class(name: str) -> Any:
    return getattr(diffusers, _listed(name, PIPELINES, "pipelines"))


def scheduler_class(name: str) -> Any:
    return getattr(diffusers, _listed(name, SCHEDULERS, "schedulers"))


def network_class(name: str) -> Any:
    _listed(name, DIFFUSERS_NETWORKS + TRANSFORMERS_NETWORKS, "networks")
    return getattr(diffusers if name in DIFFUSERS_NETWORKS else transformers, name)


def _listed(name: str, names: Collection[str], what: str) -> str:
    if name not in names:
        raise InputError(
            f"{name[:60]!a} cannot be inspected; the allowed {what} are {', '.join(names)}"
        )
    return name
