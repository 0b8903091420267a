"""Logs and prompt embeddings, each made once and kept on disk."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save

from provider_client.diffusion.encoder import PromptEncoder
from provider_client.diffusion.model import Model
from sentinel_core.documents.request import MAX_SEED, Trial
from sentinel_core.encoding import encode, sha256
from sentinel_core.files import write_atomically
from sentinel_core.logs.log import Array, Log
from sentinel_core.logs.profile import Profile

_LOGS_PER_FILE = 50


@dataclass(frozen=True)
class Sampling:
    scheduler: str
    steps: int
    guidance: float


@dataclass(frozen=True)
class Workbench:
    """What all runs share."""

    cache: Path
    encoder: PromptEncoder
    dtype: str = "float32"
    batch_size: int | None = None

    def cached(self, key: object, make: Callable[[], dict[str, Array]]) -> dict[str, Array]:
        path = self.path(key)
        if not path.exists():
            write_atomically(path, [save(make())], durable=False)
        return load_file(path)

    def path(self, key: object) -> Path:
        return self.cache / f"{sha256(encode(key))}.safetensors"

    def conditions(self, prompts: Sequence[str]) -> Array:
        key = (self.encoder.digest, prompts)
        return self.cached(key, lambda: {"rows": self.encoder.embed(prompts)})["rows"]


class Runner:
    """One model, sampled in one way."""

    def __init__(self, bench: Workbench, pipe: Any, sampling: Sampling) -> None:
        self._bench = bench
        self._model = Model(pipe)
        self.sampling = sampling
        self.digest = self._model.digest

    @cached_property
    def profile(self) -> Profile:
        return self._model.probe(
            scheduler=self.sampling.scheduler,
            num_inference_steps=self.sampling.steps,
            guidance_scale=self.sampling.guidance,
        )

    def logs(self, trials: Sequence[Trial], calls: int) -> Iterator[Log]:
        for start in range(0, len(trials), _LOGS_PER_FILE):
            yield from self._batch(trials[start : start + _LOGS_PER_FILE], calls)

    def _batch(self, trials: Sequence[Trial], calls: int) -> list[Log]:
        def generate() -> dict[str, Array]:
            made = self._model.generate(self.profile, trials, calls, self._bench.batch_size)
            logs = [entry.log for _, entry in made]
            return {
                name: np.stack([getattr(log, name) for log in logs])
                for name in ("prediction", "sample")
            }

        key, whole = (
            (self.digest, self.profile.id, n, trials) for n in (calls, self.profile.calls)
        )
        # A log of the whole window also serves a detector that reads only its start.
        stored = self._bench.cached(whole if self._bench.path(whole).exists() else key, generate)
        conditions = self._bench.conditions([trial.prompt for trial in trials])
        return list(map(Log, stored["prediction"], stored["sample"], conditions))


def trials_of(prompts: Sequence[str], label: str) -> list[Trial]:
    """Seeds follow from the label, so sets with different labels share none."""
    rng = random.Random(label)
    return [Trial(prompt, rng.randint(0, MAX_SEED)) for prompt in prompts]
