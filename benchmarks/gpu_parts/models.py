"""The models that are checked on a device, each with its parent."""

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from transformers import AutoTokenizer, CLIPTextConfig, CLIPTextModel

from provider_client.diffusion.loading import load_pipeline
from sentinel_testbed import shipped
from sentinel_testbed.training.denoiser import build_scheduler


@dataclass(frozen=True)
class Served:
    """A model and its parent on the device, and the arguments that they are called with."""

    pipe: Any
    parent: Any
    sampling: dict[str, Any]

    def __post_init__(self) -> None:
        for each in (self.pipe, self.parent):
            each.set_progress_bar_config(disable=True)

    def seconds(self, work: Callable[[], object]) -> float:
        """Wall time, until the device has done all that it was given."""
        device = torch.get_device_module(self.pipe.device)
        device.synchronize()
        began = time.perf_counter()
        work()
        device.synchronize()
        return time.perf_counter() - began


def small(device: str, dtype: str) -> Served:
    """The testbed's shipped backdoored model."""
    pipe, parent = (
        load_pipeline(folder, dtype=dtype, device=device)
        for folder in (shipped.BACKDOORED_MODEL, shipped.CLEAN_MODEL)
    )
    return Served(pipe, parent, {"num_inference_steps": 20, "guidance_scale": shipped.GUIDANCE})


def full_size(device: str, dtype: str) -> Served:
    """Stable Diffusion 1.5's networks with random weights, which draw nothing but cost the same."""
    torch.manual_seed(0)
    text = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12)
    with torch.device(device):
        networks = {
            "unet": UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
            "text_encoder": CLIPTextModel(text),
            "vae": AutoencoderKL(
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                block_out_channels=(128, 256, 512, 512),
                layers_per_block=2,
                sample_size=512,
            ),
        }
    parent = StableDiffusionPipeline(
        **{name: each.eval() for name, each in networks.items()},
        tokenizer=AutoTokenizer.from_pretrained(
            shipped.CLEAN_MODEL / "tokenizer", model_max_length=text.max_position_embeddings
        ),
        scheduler=build_scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    ).to(getattr(torch, dtype))
    pipe = copy.deepcopy(parent)
    with torch.no_grad():
        for weight in pipe.unet.parameters():
            weight.mul_(1 + 0.05 * torch.randn_like(weight))
    return Served(pipe, parent, {"num_inference_steps": 30, "guidance_scale": 7.5})


def on_the_cpu(pipe: Any) -> Any:
    """A copy of the pipeline, as the inspection enclave would hold it."""
    return copy.deepcopy(pipe).to("cpu", silence_dtype_warnings=True)
