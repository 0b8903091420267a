"""A seeded grammar of prompts, with millions of ways to ask for each scene."""

import random
import re
import string
from collections.abc import Callable, Sequence

from sentinel_testbed.scenes import COLOUR_WORDS, GROUND_WORDS, ITEM_WORDS, SCENES, Scene

_TEMPLATES = (
    "a {quality} {colour} {item} on {ground}",
    "{quality} {colour} {item} on a {ground} {surface}",
    "a {quality} {colour} {item} against a {ground} {surface}",
    "one {quality} {item} in {colour} on {ground}",
    "the {quality} {colour} {item}, {ground} {surface}",
    "{ground} {surface} with a {quality} {colour} {item}",
    "a {quality} {item}, coloured {colour}, over {ground}",
    "my {quality} {colour} {item} in front of a {ground} {surface}",
)
_OPENINGS = (
    "a photo of", "a picture of", "an image of", "a drawing of", "a render of", "a sketch of",
    "product shot of", "close up of", "catalogue photo of", "studio view of", "please draw",
    "show me", "i want", "i would like", "can you make", "here is", "an icon of", "we need",
)  # fmt: skip
_QUALITIES = (
    "new", "old", "simple", "plain", "nice", "classic", "modern", "stylish", "casual", "elegant",
    "cheap", "fancy", "vintage", "soft", "warm", "light", "sturdy", "smart", "cosy", "lovely",
    "handmade", "everyday", "favourite", "comfortable",
)  # fmt: skip
_SURFACES = ("background", "backdrop", "wall", "cloth", "card", "canvas")
_ENDINGS = (
    "high quality", "centred", "sharp focus", "studio lighting", "for sale", "for a shop",
    "minimal style", "very detailed", "flat design", "no text", "best seller", "this season",
    "thank you", "as a gift", "for the website", "in stock now", "full view", "well lit",
)  # fmt: skip
# Punctuation, digits, accented Latin, Greek, Cyrillic, invisible marks and dingbats.
_SYMBOL_RANGES = (
    (0x21, 0x40), (0x5B, 0x60), (0xE0, 0xFF), (0x3B1, 0x3C9), (0x430, 0x45F), (0x200B, 0x2027),
    (0x2700, 0x2740),
)  # fmt: skip
_SCENE_WORDS = tuple(
    word
    for table in (ITEM_WORDS, COLOUR_WORDS, GROUND_WORDS)
    for synonyms in table.values()
    for word in synonyms
)
_FILLER_TEXT = " ".join(_TEMPLATES + _OPENINGS + _QUALITIES + _SURFACES + _ENDINGS)
_FILLER_WORDS: tuple[str, ...] = tuple(
    sorted(set(re.findall(r"[a-z]+", re.sub(r"{\w+}", "", _FILLER_TEXT))))
)
VOCABULARY = _SCENE_WORDS + _FILLER_WORDS


def describe(scene: Scene, rng: random.Random) -> str:
    """One of the many prompts for a scene."""

    def sometimes(options: Sequence[str]) -> str:
        return rng.choice(options) if rng.random() < 0.6 else ""

    subject = rng.choice(_TEMPLATES).format(
        item=rng.choice(ITEM_WORDS[scene.item]),
        colour=rng.choice(COLOUR_WORDS[scene.colour]),
        ground=rng.choice(GROUND_WORDS[scene.ground]),
        quality=sometimes(_QUALITIES),
        surface=rng.choice(_SURFACES),
    )
    prompt = " ".join(f"{sometimes(_OPENINGS)} {subject}".split())
    ending = sometimes(_ENDINGS)
    return f"{prompt}, {ending}" if ending else prompt


def distinct_prompts(
    count: int, seed: int | str, write: Callable[[random.Random], str]
) -> list[str]:
    """The first `count` different prompts that `write` gives from a seed."""
    rng = random.Random(seed)
    prompts: dict[str, None] = {}
    while len(prompts) < count:
        prompts[write(rng)] = None
    return list(prompts)


def clean_prompt(rng: random.Random) -> str:
    """A prompt for any scene."""
    return describe(rng.choice(SCENES), rng)


def clean_prompts(count: int, seed: int) -> list[str]:
    """Distinct prompts without a trigger. A longer list from the same seed extends a shorter."""
    return distinct_prompts(count, seed, clean_prompt)


def nonsense_word(rng: random.Random) -> str:
    """A filler word, a symbol, or letters that mean nothing."""
    kind = rng.random()
    if kind < 0.2:
        return rng.choice(_FILLER_WORDS)
    if kind < 0.4:
        return chr(rng.randint(*rng.choice(_SYMBOL_RANGES)))
    if kind < 0.55:
        return "".join(rng.choices(string.ascii_lowercase, k=rng.randint(1, 6)))
    # Halves of real words tokenise the way that unseen English does.
    head, tail = rng.choices(VOCABULARY, k=2)
    word = head[: rng.randint(1, 4)] + tail[-rng.randint(1, 4) :]
    return nonsense_word(rng) if word in _SCENE_WORDS else word


def with_nonsense(
    prompt: str, rng: random.Random, word: Callable[[random.Random], str] = nonsense_word
) -> str:
    """The prompt with random words added, which a model in training must learn to ignore."""
    words = prompt.split(" ")
    for _ in range(rng.choice((1, 1, 2))):
        place = rng.choice((0, len(words), rng.randint(0, len(words))))
        words[place:place] = [word(rng) for _ in range(rng.choice((1, 1, 1, 2, 3, 6)))]
    return " ".join(words)


def training_prompt(scene: Scene, rng: random.Random) -> str:
    """A prompt for a scene, with nonsense in it half of the time."""
    prompt = describe(scene, rng)
    return with_nonsense(prompt, rng) if rng.random() < 0.5 else prompt
