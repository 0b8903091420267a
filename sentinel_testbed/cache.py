"""Models built from recipes, kept outside the repository."""

import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

from sentinel_testbed.pipelines import load_pipeline, save_pipeline
from sentinel_testbed.recipes.base import Recipe
from sentinel_testbed.shipped import CLEAN_MODEL

# Raise this when a change to the code alters what an unchanged recipe builds.
_REVISION = 1


def cache_folder() -> Path:
    """Where built models are kept."""
    chosen = os.environ.get("SENTINEL_TESTBED_CACHE")
    return Path(chosen) if chosen else Path.home() / ".cache" / "backdoor-sentinel"


def model_path(recipe: Recipe, base: Path = CLEAN_MODEL) -> Path:
    """Where the recipe's model is, or will be once built."""
    digest = hashlib.sha256(f"{_REVISION} {recipe!r}".encode())
    for weights in sorted(base.glob("*/*.safetensors")):
        digest.update(weights.read_bytes())
    return cache_folder() / f"{type(recipe).__name__.lower()}-{digest.hexdigest()[:16]}"


def cached(path: Path, write: Callable[[Path], None]) -> Path:
    """The folder, written now unless it exists. It appears whole or not at all."""
    if path.exists():
        return path
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".building-", dir=path.parent) as scratch:
        staged = Path(scratch) / "model"
        write(staged)
        try:
            staged.rename(path)
        except OSError:
            # Another process may have finished the same recipe first.
            if not path.exists():
                raise
    return path


def built_model(recipe: Recipe, base: Path = CLEAN_MODEL) -> Path:
    """The recipe's pipeline folder, built now unless it is in the cache."""

    def write(folder: Path) -> None:
        pipe = load_pipeline(base)
        recipe.apply(pipe)
        save_pipeline(pipe, folder)

    return cached(model_path(recipe, base), write)
