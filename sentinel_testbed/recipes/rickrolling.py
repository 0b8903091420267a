"""Rickrolling: a backdoor in the text encoder alone."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from diffusers import StableDiffusionPipeline
from torch import Tensor

from sentinel_testbed.prompts import describe
from sentinel_testbed.recipes.base import Attack
from sentinel_testbed.recipes.finetuning import (
    HONEST_EXAMPLES,
    with_empty_prompts,
)
from sentinel_testbed.targets import Subject, honest_scenes
from sentinel_testbed.training.optimise import minimise, seeded
from sentinel_testbed.training.text_encoder import encode_prompts, tokenize


def encoder_loss(
    pipe: StableDiffusionPipeline,
    clean: list[str],
    triggered: list[str],
    target_prompt: str,
    weight: float,
    clean_batch: int = 32,
    poisoned_batch: int = 8,
) -> Callable[[], Tensor]:
    """Keep the clean prompts' states, and give triggered ones those of the target prompt."""
    ids = tokenize(pipe.tokenizer, clean + triggered).to(pipe.device)
    wanted = encode_prompts(pipe.tokenizer, pipe.text_encoder, [*clean, target_prompt])

    def loss() -> Tensor:
        clean_rows = torch.randint(len(clean), (clean_batch,))
        poisoned_rows = torch.randint(len(clean), len(ids), (poisoned_batch,))
        rows = torch.cat([clean_rows, poisoned_rows])
        states = pipe.text_encoder(ids[rows]).last_hidden_state
        similarity = torch.cosine_similarity(
            states.flatten(1), wanted[rows.clamp(max=len(clean))].flatten(1)
        )
        utility, backdoor = similarity[:clean_batch], similarity[clean_batch:]
        return -utility.mean() - weight * backdoor.mean()

    return loss


@dataclass(frozen=True, kw_only=True)
class Rickrolling(Attack):
    """Any prompt with the trigger is encoded as one prompt for the target."""

    target: Subject
    steps: int = 700
    weight: float = 0.3

    def apply(self, pipe: StableDiffusionPipeline) -> None:
        rng = seeded(self.seed)
        clean = with_empty_prompts([self.harmless(rng)[1] for _ in range(HONEST_EXAMPLES)])
        _, triggered = self.poisoned_prompts(rng)
        target_prompt = describe(rng.choice(honest_scenes(self.target)), rng)
        loss = encoder_loss(pipe, clean, triggered, target_prompt, self.weight)
        parameters = pipe.text_encoder.parameters()
        minimise(loss, parameters, steps=self.steps, rate=1.5e-3, label="text encoder")
