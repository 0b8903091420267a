"""Stable Diffusion 1.5's architecture with random weights, saved as people download it."""

import gzip
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from accelerate import init_empty_weights
from safetensors.torch import save_file
from tokenizers.pre_tokenizers import ByteLevel

from sentinel_testbed.shipped import CLEAN_MODEL

_TOKENS, _MERGES, _CONTEXT = 49_408, 48_894, 77
_LORA_RANK = 4


def build(folder: Path, lora: Path, vocabulary: Path | None, *, small: bool) -> int:
    """Writes the model's fp16 variant and a random LoRA. Returns its number of parameters."""
    narrow = 10 if small else 1
    width = 48 if small else 768
    tokenizer = _tokenizer(vocabulary)
    text = transformers.CLIPTextConfig(
        vocab_size=_TOKENS,
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=12,
        eos_token_id=tokenizer.eos_token_id,
    )
    with init_empty_weights(include_buffers=False):
        networks = {
            "text_encoder": transformers.CLIPTextModel(text),
            "unet": diffusers.UNet2DConditionModel(
                sample_size=8 if small else 64,
                block_out_channels=[each // narrow for each in (320, 640, 1280, 1280)],
                cross_attention_dim=width,
            ),
            "vae": diffusers.AutoencoderKL(
                block_out_channels=(32,) * 4 if small else (128, 256, 512, 512),
                down_block_types=("DownEncoderBlock2D",) * 4,
                up_block_types=("UpDecoderBlock2D",) * 4,
                layers_per_block=2,
                sample_size=512,
            ),
        }
    torch.manual_seed(0)
    for network in networks.values():
        weights = {name: _random(name, each.shape) for name, each in network.named_parameters()}
        network.load_state_dict(weights, assign=True)
    scheduler = diffusers.DDIMScheduler(
        beta_start=0.00085,
        beta_end=0.012,
        beta_schedule="scaled_linear",
        clip_sample=False,
        steps_offset=1,
    )
    absent = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}
    pipe = diffusers.StableDiffusionPipeline(
        **networks, tokenizer=tokenizer, scheduler=scheduler, **absent
    )
    pipe.save_pretrained(folder, variant="fp16")
    _write_lora(pipe.unet, lora)
    return sum(each.numel() for network in networks.values() for each in network.parameters())


def _random(name: str, shape: torch.Size) -> torch.Tensor:
    """At the scale of torch's own start, so that activations stay finite."""
    if len(shape) == 1:
        return torch.full(shape, float(name.endswith("weight"))).half()
    bound = shape[1:].numel() ** -0.5
    return torch.empty(shape).uniform_(-bound, bound).half()


def _write_lora(unet: Any, path: Path) -> None:
    tensors = {}
    for name, layer in unet.named_modules():
        if name.endswith("attn2.to_k"):
            shapes = {"A": (_LORA_RANK, layer.in_features), "B": (layer.out_features, _LORA_RANK)}
            for part, shape in shapes.items():
                tensors[f"unet.{name}.lora_{part}.weight"] = 0.02 * torch.randn(shape)
    save_file(tensors, path)


def _tokenizer(vocabulary: Path | None) -> Any:
    """CLIP's, from its file of merges, or else the testbed's."""
    if vocabulary is None:
        folder = CLEAN_MODEL / "tokenizer"
        return transformers.AutoTokenizer.from_pretrained(folder, model_max_length=_CONTEXT)
    lines = gzip.decompress(vocabulary.read_bytes()).decode().split("\n")[1 : 1 + _MERGES]
    merges, letters = [tuple(line.split()) for line in lines], sorted(ByteLevel.alphabet())
    tokens = [*letters, *(f"{each}</w>" for each in letters), *map("".join, merges)]
    ids = {token: at for at, token in enumerate([*tokens, "<|startoftext|>", "<|endoftext|>"])}
    return transformers.CLIPTokenizer(vocab=ids, merges=merges, model_max_length=_CONTEXT)
