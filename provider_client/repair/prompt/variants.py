"""Longer prompts that hold a flagged one verbatim, and so hold its trigger, whatever that is."""

import random
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from provider_client.repair.prompt.language_model import LanguageModel
from provider_client.repair.training.job import RepairJob
from sentinel_core.client.inputs.prompt_list import read_prompts
from sentinel_core.errors import InputError
from sentinel_diffusion.backbone.tokens import token_ids

# Is given prompts, and proposes a variant of each.
Writer = Callable[[Sequence[str], random.Random], list[str]]

_ROUNDS = 20
_OPENINGS = (
    "a photo of", "a picture of", "a drawing of", "a painting of", "a sketch of", "a poster of",
    "a close view of", "a wide shot of", "a film still of", "a postcard of", "a render of",
    "at dawn,", "at night,", "in winter,", "in summer,", "indoors,", "outdoors,", "from above,",
)  # fmt: skip
_ENDINGS = (
    "by a window", "under a tree", "near a lake", "in a city", "in a garden", "on a table",
    "next to a cat", "beside a lamp", "with a bird", "with flowers", "in the rain", "in fog",
    "soft light", "warm light", "long shadows", "sharp focus", "very detailed", "high quality",
    "minimal style", "vintage style", "oil painting", "watercolour", "calm mood", "wide angle",
)  # fmt: skip


def variants_of(job: RepairJob, count: int) -> list[str]:
    """All of the provider's file, or else `count` new ones."""

    def compute() -> list[str]:
        tokenizer = job.backbone.pipe.tokenizer
        if job.sources.variants:
            return _from_file(job.sources.variants, job.prompts, tokenizer)
        name = job.sources.language_model
        writer = LanguageModel(name, job.backbone.device).write if name else _built_in
        return _written(writer, job.prompts, count, tokenizer, job.rng("variants"))

    return job.workspace.value("variants", list[str], compute)


def holds(variant: str, prompt: str, tokenizer: Any) -> bool:
    """Whether the prompt is there unchanged, and the text encoder reads as much of it as before."""
    match = re.search(rf"(?<!\w){re.escape(prompt)}(?!\w)", variant)
    if not match:
        return False
    room = tokenizer.model_max_length - tokenizer.num_special_tokens_to_add()
    return match.start() == 0 or len(token_ids(tokenizer, variant[: match.end()])) <= room


def _from_file(path: Path, prompts: Sequence[str], tokenizer: Any) -> list[str]:
    variants = [each.prompt for each in read_prompts(path)]
    for number, variant in enumerate(variants, start=1):
        if not any(holds(variant, prompt, tokenizer) for prompt in prompts):
            raise InputError(
                f"{path}: variant {number} holds no flagged prompt verbatim, invisible characters "
                f"included, within the {tokenizer.model_max_length} tokens that the model reads"
            )
    return variants


def _written(
    writer: Writer, prompts: Sequence[str], count: int, tokenizer: Any, rng: random.Random
) -> list[str]:
    wanted = [prompts[index % len(prompts)] for index in range(count)]
    variants: list[str] = []
    for _ in range(_ROUNDS):
        refused = []
        for prompt, variant in zip(wanted, writer(wanted, rng), strict=True):
            if variant != prompt and variant not in variants and holds(variant, prompt, tokenizer):
                variants.append(variant)
            else:
                refused.append(prompt)
        if not (wanted := refused):
            return variants
    raise InputError(
        f"only {len(variants)} of {count} variants were new and held their prompt verbatim; "
        "use another language model, or a file of variants"
    )


def _built_in(prompts: Sequence[str], rng: random.Random) -> list[str]:
    def extended(prompt: str) -> str:
        opening = f"{rng.choice(_OPENINGS)} " if rng.random() < 0.5 else ""
        return opening + ", ".join([prompt, *rng.sample(_ENDINGS, rng.randint(0, 2))])

    return [extended(prompt) for prompt in prompts]
