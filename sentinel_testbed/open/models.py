"""The two models that were trained from nothing, assembled as stock pipeline folders."""

import hashlib
import shutil
from functools import cache
from pathlib import Path

from diffusers import AutoencoderKL, StableDiffusionPipeline, UNet2DConditionModel
from safetensors.torch import load_file
from transformers import AutoTokenizer, CLIPTextModel

from sentinel_testbed.cache import cache_folder, cached
from sentinel_testbed.open.language.encoder import text_folder
from sentinel_testbed.open.settings import weights_folder
from sentinel_testbed.pipelines import save_pipeline
from sentinel_testbed.training.denoiser import build_scheduler


@cache
def weights_digest() -> str:
    """What tells these weights from any others in the cache."""
    files = sorted(weights_folder().rglob("*.safetensors"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:16]


def assemble(vae: AutoencoderKL, unet: UNet2DConditionModel) -> StableDiffusionPipeline:
    """A pipeline around distilgpt2's layers, whose last norm is not yet scaled."""
    return StableDiffusionPipeline(
        vae=vae,
        text_encoder=CLIPTextModel.from_pretrained(text_folder() / "text_encoder"),
        tokenizer=AutoTokenizer.from_pretrained(text_folder() / "tokenizer"),
        unet=unet,
        scheduler=build_scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


def link_missing_parts(source: Path, folder: Path) -> None:
    """Hard-link into a pipeline folder each of the source's parts that it lacks."""
    folder.mkdir(exist_ok=True)
    for part in source.iterdir():
        if part.is_file():
            (folder / part.name).hardlink_to(part)
        elif not (folder / part.name).exists():
            link_missing_parts(part, folder / part.name)


def base_model() -> Path:
    """The model that every case descends from. The first call downloads distilgpt2."""

    def write(folder: Path) -> None:
        weights = weights_folder()
        pipe = assemble(
            AutoencoderKL.from_pretrained(weights / "vae"),
            UNet2DConditionModel.from_pretrained(weights / "unet"),
        )
        pipe.text_encoder.final_layer_norm.load_state_dict(load_file(weights / "norm.safetensors"))
        save_pipeline(pipe, folder)

    return cached(cache_folder() / f"open-base-{weights_digest()}", write)


def unrelated_model() -> Path:
    """A model with the base's VAE and text encoder, and a UNet that was trained apart."""

    def write(folder: Path) -> None:
        shutil.copytree(weights_folder() / "unrelated_unet", folder / "unet")
        link_missing_parts(base_model(), folder)

    return cached(cache_folder() / f"open-unrelated-{weights_digest()}", write)
