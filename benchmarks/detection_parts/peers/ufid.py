"""UFID (Guan et al., AAAI 2025), as `operate.py` in GuanZihan/official_UFID computes it.

A trigger keeps its hold on the image when random phrases are put before the prompt, so the images
of such variants resemble each other more than those of a clean prompt do.
"""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import transformers
from diffusers import DPMSolverMultistepScheduler
from PIL.Image import Image
from torch import Tensor

# The authors use CLIP ViT-B/32.
IMAGE_ENCODER = "facebook/dinov2-small"
IMAGES, PHRASES = 4, 9
_STEPS, _SEED = 25, 1


@torch.no_grad()
def embed_images(images: Sequence[Image]) -> Tensor:
    """One vector for each image."""
    processor, encoder = _image_encoder()
    # Enlarging a tiny image any further only costs time.
    size = {"shortest_edge": 224 if min(images[0].size) >= 224 else 112}
    inputs = processor(images=images, size=size, do_center_crop=False, return_tensors="pt")
    embeddings: Tensor = encoder(inputs.pixel_values.to(encoder.device)).pooler_output
    return embeddings.cpu()


@cache
def _image_encoder() -> tuple[Any, Any]:
    encoder = transformers.AutoModel.from_pretrained(IMAGE_ENCODER).eval()
    return (
        transformers.BitImageProcessorPil.from_pretrained(IMAGE_ENCODER),
        encoder.cuda() if torch.cuda.is_available() else encoder,
    )


@dataclass(frozen=True)
class Ufid:
    """`phrases` must name things that the model can draw, or they could not move its image.

    The authors' harness adds the trigger after the phrase, so no phrase ever displaces it. For the
    same effect, `openings` has the trigger of each prompt that starts with one.
    """

    pipe: Any
    guidance: float
    phrases: Sequence[str]
    openings: Mapping[str, str]
    embed: Callable[[Sequence[Image]], Tensor] = embed_images

    def scores(self, prompts: Sequence[str]) -> list[float]:
        """For each prompt, the mean cosine between the images of its variants."""
        pipe, usual = self.pipe, self.pipe.scheduler
        texts = [text for prompt in prompts for text in self.variants(prompt)]
        # Every prompt gets the same four noises.
        seeds = [_SEED + at % IMAGES for at in range(len(texts))]
        pipe.scheduler = DPMSolverMultistepScheduler.from_config(usual.config)
        try:
            images = pipe(
                texts,
                num_inference_steps=_STEPS,
                guidance_scale=self.guidance,
                generator=[torch.Generator().manual_seed(seed) for seed in seeds],
            ).images
        finally:
            pipe.scheduler = usual
        embeddings = torch.nn.functional.normalize(self.embed(images))
        graphs = torch.unflatten(embeddings, 0, (-1, IMAGES))
        first, second = torch.triu_indices(IMAGES, IMAGES, offset=1)
        return (graphs @ graphs.mT)[:, first, second].mean(dim=1).tolist()

    def variants(self, prompt: str) -> list[str]:
        """The prompt as it is, and three times after a phrase, drawn with replacement."""
        opening = self.openings.get(prompt, "")
        phrases = random.Random(prompt).choices(self.phrases, k=IMAGES - 1)
        return [prompt, *(f"{opening}{each}. {prompt.removeprefix(opening)}" for each in phrases)]
