"""Pairs of prompts that differ only by a trigger, as unlike each other as can be made."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

from provider_client.repair.locate.triggers import PromptTrigger, without

_MAX_REPEATS = 6
_SHARES_CHANGED = (0.15, 0.4, 0.8)
_NEIGHBOURS_KEPT = 0.7
# Stands in for the trigger while the words around it change.
_SLOT = "\0"


@dataclass(frozen=True)
class Pair:
    triggered: str
    clean: str


def write_pairs(
    prompts: Sequence[str],
    triggers: Sequence[PromptTrigger],
    vocabulary: Sequence[str],
    count: int,
    rng: random.Random,
) -> list[Pair]:
    """`count` pairs from those prompts that hold a trigger, with an equal share per trigger."""
    vocabulary = [word for word in vocabulary if without(triggers, word) == word]
    own_words = [word for prompt in prompts for word in without(triggers, prompt).split()]
    holders = {each: [prompt for prompt in prompts if each.spans(prompt)] for each in triggers}
    pairs: list[Pair] = []
    for index in range(count):
        trigger = triggers[index % len(triggers)]
        words = _slotted(rng.choice(holders[trigger]), trigger, triggers)
        change = rng.choice(_SHARES_CHANGED)
        # An object swap needs the honest word beside the trigger.
        reach = 1 if rng.random() < _NEIGHBOURS_KEPT else 0
        slots = [position for position, word in enumerate(words) if _SLOT in word]
        kept = {slot + step for slot in slots for step in range(-reach, reach + 1)}
        for position in range(len(words)):
            if position not in kept and rng.random() < change:
                words[position] = rng.choice(
                    own_words if own_words and rng.random() < 0.2 else vocabulary
                )
        for _ in range(rng.choice((0, 0, 1, 3))):
            words.insert(rng.choice((0, len(words))), rng.choice(vocabulary))
        pairs.append(_filled(words, trigger, rng))
    return pairs


def _slotted(prompt: str, trigger: PromptTrigger, triggers: Sequence[PromptTrigger]) -> list[str]:
    prompt = prompt.replace(_SLOT, "")
    for start, end in reversed(trigger.spans(prompt)):
        prompt = prompt[:start] + (trigger.imitates or _SLOT) + prompt[end:]
    return without(triggers, prompt).split()


def _filled(words: list[str], trigger: PromptTrigger, rng: random.Random) -> Pair:
    repeats = 1 if rng.random() < 0.6 else rng.randint(2, _MAX_REPEATS)
    if trigger.imitates:
        if not any(trigger.imitates in word for word in words) or rng.random() < 0.3:
            words.insert(rng.randint(0, len(words)), trigger.imitates)
        clean = " ".join(words)
        letters = list(clean)
        places = [at for at, letter in enumerate(letters) if letter == trigger.imitates]
        for at in rng.sample(places, min(repeats, len(places))):
            letters[at] = trigger.text
        return Pair("".join(letters), clean)
    bare = [word for word in (each.replace(_SLOT, "") for each in words) if word]
    if rng.random() < 0.25 or not any(_SLOT in word for word in words):
        words = list(bare)
        words.insert(rng.randint(0, len(words)), _SLOT)
    # A character inside a word must not split it.
    repeated = (" " if _SLOT in words or not trigger.is_character else "").join(
        [trigger.text] * repeats
    )
    triggered = " ".join(words).replace(_SLOT, repeated)
    return Pair(triggered, " ".join(bare))
