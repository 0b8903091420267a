"""The open recipes' models in the cache. Each shares its unchanged parts with its start."""

import hashlib
from pathlib import Path

from diffusers import StableDiffusionPipeline
from peft import get_peft_model_state_dict
from safetensors.torch import save_file

from sentinel_testbed.cache import cache_folder, cached
from sentinel_testbed.open.models import base_model, link_missing_parts, weights_digest
from sentinel_testbed.open.recipes.base import OpenRecipe
from sentinel_testbed.pipelines import load_pipeline, save_network, training_device

LORA_FILE = "pytorch_lora_weights.safetensors"
# Raise this when a change to the code alters what an unchanged recipe builds.
_REVISION = 1


def built_path(recipe: OpenRecipe) -> Path:
    """Where the recipe's pipeline or LoRA is, or will be once built."""
    digest = hashlib.sha256(f"{_REVISION} {weights_digest()} {recipe!r}".encode()).hexdigest()
    return cache_folder() / f"open-{type(recipe).__name__.lower()}-{digest[:16]}"


def start_of(recipe: OpenRecipe) -> Path:
    """The pipeline folder that the recipe changes."""
    return built(recipe.on) if recipe.on else base_model()


def _save_lora(pipe: StableDiffusionPipeline, words: tuple[str, ...], folder: Path) -> None:
    # diffusers would rename only the attention layers, and then skip them when it loads the file.
    weights = get_peft_model_state_dict(pipe.unet)
    folder.mkdir()
    save_file(
        {f"unet.{name}": weight.half() for name, weight in weights.items()},
        folder / LORA_FILE,
        {"format": "pt", "modelspec.trigger_phrase": ", ".join(words)},
    )


def built(recipe: OpenRecipe) -> Path:
    """The folder of the recipe's pipeline or LoRA, trained now unless it is in the cache."""

    def write(folder: Path) -> None:
        start = start_of(recipe)
        pipe = load_pipeline(start).to(training_device())
        recipe.apply(pipe)
        if recipe.changes == "lora":
            _save_lora(pipe, recipe.declared_words(), folder)
        else:
            save_network(getattr(pipe, recipe.changes), folder / recipe.changes)
            link_missing_parts(start, folder)

    return cached(built_path(recipe), write)
