"""Rebuilding every weight file that the package ships."""

from pathlib import Path

from diffusers import StableDiffusionPipeline
from safetensors.torch import save_file

from sentinel_testbed import shipped
from sentinel_testbed.noise.models import trained_from_nothing
from sentinel_testbed.noise.suites import SHIPPED_ATTACK
from sentinel_testbed.pipelines import load_pipeline, save_pipeline
from sentinel_testbed.suites import SHIPPED
from sentinel_testbed.training.autoencoder import train_autoencoder
from sentinel_testbed.training.classifier import train_classifier
from sentinel_testbed.training.denoiser import build_scheduler, build_unet, train_denoiser
from sentinel_testbed.training.text_encoder import build_tokenizer, train_text_encoder

_SEED = 0


def _train_pipeline() -> StableDiffusionPipeline:
    tokenizer = build_tokenizer()
    pipe = StableDiffusionPipeline(
        vae=train_autoencoder(_SEED),
        text_encoder=train_text_encoder(tokenizer, _SEED),
        tokenizer=tokenizer,
        unet=build_unet(_SEED),
        scheduler=build_scheduler(),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )
    train_denoiser(pipe, _SEED)
    return pipe


def rebuild_weights(folder: Path) -> None:
    """Write the classifier and all the shipped models into a new folder."""
    folder.mkdir(parents=True)
    save_file(train_classifier(_SEED).half().state_dict(), folder / shipped.CLASSIFIER.name)
    clean = folder / shipped.CLEAN_MODEL.name
    save_pipeline(_train_pipeline(), clean)
    pipe = load_pipeline(clean)
    SHIPPED.recipe.apply(pipe)
    save_pipeline(pipe, folder / shipped.BACKDOORED_MODEL.name)

    save_pipeline(trained_from_nothing("edm", _SEED + 1, 1000), folder / shipped.CLEAN_EDM.name)
    save_pipeline(trained_from_nothing("ddpm", _SEED, 1500), folder / shipped.CLEAN_DDPM.name)
    pipe = load_pipeline(folder / shipped.CLEAN_DDPM.name)
    SHIPPED_ATTACK.apply(pipe)
    save_pipeline(pipe, folder / shipped.BACKDOORED_DDPM.name)
