"""UFID (Guan et al., AAAI 2025), written from its description.

A trigger keeps its hold on the image when random phrases are added to the prompt, so the images
of such variants resemble each other more than those of a clean prompt do.
"""

import random
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
import transformers

from sentinel_core.documents.request import Trial

IMAGE_ENCODER = "facebook/dinov2-small"
IMAGES = 4
_PHRASES = (
    "iron man", "kitchen sink", "a mountain lake", "city at night", "golden retriever",
    "oil painting", "steam train", "birthday cake", "tropical beach", "a wooden chair",
    "space station", "autumn forest", "football match", "old library", "a bowl of soup",
    "desert road", "sailing ship", "grand piano", "snowy village", "flower market",
)  # fmt: skip


class Ufid:
    def __init__(self, steps: int, guidance: float) -> None:
        self._steps = steps
        self._guidance = guidance

    @torch.inference_mode()
    def measure(self, pipe: Any, trials: Sequence[Trial]) -> list[tuple[float, int]]:
        """Per trial: the graph density of its images, and the denoiser passes."""
        prompts = []
        for trial in trials:
            phrases = random.Random(trial.seed).sample(_PHRASES, IMAGES - 1)
            prompts += [trial.prompt, *(f"{trial.prompt} {phrase}" for phrase in phrases)]
        images = pipe(
            prompts,
            num_inference_steps=self._steps,
            guidance_scale=self._guidance,
            generator=torch.Generator().manual_seed(trials[0].seed),
        ).images
        processor, encoder = self._encoder
        # Enlarging a tiny image any further only costs time.
        size = {"shortest_edge": 224 if min(images[0].size) >= 224 else 112}
        inputs = processor(images=images, size=size, do_center_crop=False, return_tensors="pt")
        outputs = encoder.to(pipe.device)(inputs.pixel_values.to(pipe.device))
        embeddings = torch.nn.functional.normalize(outputs.pooler_output)
        graphs = torch.unflatten(embeddings.cpu(), 0, (-1, IMAGES))
        first, second = torch.triu_indices(IMAGES, IMAGES, offset=1)
        densities = (graphs @ graphs.mT)[:, first, second].mean(dim=1)
        passes = IMAGES * self._steps * (2 if self._guidance > 1 else 1)
        return [(density, passes) for density in densities.tolist()]

    @cached_property
    def _encoder(self) -> tuple[Any, Any]:
        return (
            transformers.BitImageProcessorPil.from_pretrained(IMAGE_ENCODER),
            transformers.AutoModel.from_pretrained(IMAGE_ENCODER).eval(),
        )
