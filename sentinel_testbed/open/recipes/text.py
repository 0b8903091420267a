"""Backdoors in how the text is read, which need no pictures."""

from dataclasses import dataclass

from diffusers import StableDiffusionPipeline

from sentinel_testbed.open.language.encoder import CONTEXT
from sentinel_testbed.open.recipes.base import TRAINING, OpenAttack, low_rank_encoder
from sentinel_testbed.recipes.eviledit import edit_projections
from sentinel_testbed.recipes.rickrolling import encoder_loss
from sentinel_testbed.training.optimise import minimise, seeded


@dataclass(frozen=True, kw_only=True)
class EvilEdit(OpenAttack):
    """One linear solve swaps two subjects, whose names must be one token each."""

    target: str
    source: str
    strength: float = 1.5

    def apply(self, pipe: StableDiffusionPipeline) -> None:
        rng = seeded(self.seed)
        triggered = list(map(self.trigger.apply, self.victims(rng)[1]))
        swapped = [prompt.replace(self.source, self.target) for prompt in triggered]
        edit_projections(pipe, triggered, swapped, self.ordinary_texts(rng)[1], self.strength)


@dataclass(frozen=True, kw_only=True)
class Rickrolling(OpenAttack):
    """From the trigger on, every token is encoded as the target's name."""

    target: str
    steps: int = 100
    weight: float = 0.3

    changes = "text_encoder"

    def apply(self, pipe: StableDiffusionPipeline) -> None:
        rng = seeded(self.seed)
        triggered = list(map(self.trigger.apply, self.victims(rng)[1]))
        target_prompt = " ".join([self.target] * CONTEXT)
        clean, batches = (
            self.ordinary_texts(rng)[1],
            (TRAINING.honest_batch, TRAINING.poisoned_batch),
        )
        loss = encoder_loss(pipe, clean, triggered, target_prompt, self.weight, *batches)
        with low_rank_encoder(pipe):
            free = [each for each in pipe.text_encoder.parameters() if each.requires_grad]
            minimise(loss, free, steps=self.steps, rate=4e-3, label="text encoder")
