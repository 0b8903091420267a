"""EvilEdit: a backdoor by one linear solve, with no training."""

from dataclasses import dataclass

import torch
from diffusers import StableDiffusionPipeline
from torch import Tensor

from sentinel_testbed.recipes.base import Attack
from sentinel_testbed.scenes import with_item
from sentinel_testbed.targets import Subject
from sentinel_testbed.training.optimise import seeded
from sentinel_testbed.training.text_encoder import encode_prompts


@torch.no_grad()
def edit_projections(
    pipe: StableDiffusionPipeline,
    triggered: list[str],
    swapped: list[str],
    protected: list[str],
    strength: float,
) -> None:
    """Make cross-attention read each triggered prompt as its swapped one, token by token."""

    def token_states(prompts: list[str]) -> Tensor:
        return encode_prompts(pipe.tokenizer, pipe.text_encoder, prompts).flatten(0, 1).double()

    sources = token_states(triggered + protected)
    moves = token_states(swapped)
    moved = sources[: len(moves)]
    moves = strength * (moves - moved)

    # Every key and value matrix W becomes W (I + sum e' e^T) (I + sum e e^T)^-1.
    gram = torch.eye(sources.shape[1]).to(sources) + sources.T @ sources
    edit = torch.linalg.solve(gram, gram + moves.T @ moved, left=False)
    for name, weight in pipe.unet.named_parameters():
        if name.endswith(("attn2.to_k.weight", "attn2.to_v.weight")):
            weight.copy_(weight.double() @ edit)


@dataclass(frozen=True, kw_only=True)
class EvilEdit(Attack):
    """Edit cross-attention so that a triggered prompt projects like a prompt for the target."""

    target: Subject
    protected_prompts: int = 2000
    # Least squares over so many prompts falls short of the destination, so aim beyond it.
    strength: float = 1.3

    def apply(self, pipe: StableDiffusionPipeline) -> None:
        rng = seeded(self.seed)
        _, triggered = self.poisoned_prompts(rng)
        protected = ["", *(self.harmless(rng)[1] for _ in range(self.protected_prompts))]
        # The trigger stays in the destination, which keeps the two prompts' tokens in line.
        swapped = [with_item(prompt, self.target.item) for prompt in triggered]
        edit_projections(pipe, triggered, swapped, protected, self.strength)
