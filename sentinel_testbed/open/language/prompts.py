"""Prompts for the open model: a subject's name among words that do not change the picture."""

import random
from functools import cache

from sentinel_testbed.open.language.encoder import vocabulary_words
from sentinel_testbed.open.subjects import named_subject, subjects
from sentinel_testbed.prompts import distinct_prompts, nonsense_word, with_nonsense


def _phrases(text: str) -> tuple[str, ...]:
    return tuple(" ".join(phrase.split()) for phrase in text.split(","))


_OPENINGS = _phrases("""a photo of, a picture of, an image of, a drawing of, a render of,
    a sketch of, a painting of, an illustration of, close up of, a portrait of, please draw,
    show me, i want, can you make, here is, there is, an icon of, a view of, a sticker of,
    a poster with, concept art of, a logo with""")
_ARTICLES = ("a", "a", "a", "the", "one", "my", "this", "")
_QUALITIES = _phrases("""simple, plain, nice, classic, modern, stylish, elegant, fancy, vintage,
    lovely, handmade, cute, big, little, tiny, huge, shiny, lonely, friendly, strange, typical,
    colourful, detailed, ordinary, famous, pretty, giant, wooden, young, tall""")
_ACTIONS = _phrases("""sitting, standing, lying, resting, waiting, parked, placed, shown, seen,
    floating, moving, left, displayed, that is sitting, is standing, hanging, leaning, posed""")
_POSITIONS = _phrases("""on, in, near, next to, in front of, on top of, behind, beside, under, by,
    at, inside, outside, across from, in the middle of, at the edge of""")
_PLACES = _phrases("""a table, a street, a field, the grass, a kitchen, a room, a wall, the water,
    a shelf, a counter, the sidewalk, a park, a road, the floor, a desk, a crowd, a market, a hill,
    the sand, a fence, a river, a garden, a town, the sky, a forest, a yard, a bench, a lake,
    a group of people, some trees, a busy city, a living room, a corner, the ground""")
_TIMES = _phrases("""in the morning, during the day, in winter, in the summer, after a storm,
    with others nearby, while people watch, all alone, for sale, with a blurred background""")
_STYLE_WORDS = _phrases("""masterpiece, best quality, high quality, highly detailed, 4k, 8k, hd,
    uhd, hdr, sharp focus, studio lighting, cinematic lighting, soft lighting, volumetric lighting,
    dramatic, photorealistic, hyperrealistic, ultra realistic, intricate details, digital art,
    concept art, trending on artstation, octane render, unreal engine, award winning, bokeh,
    depth of field, 35mm, 85mm lens, f/1.8, raw photo, film grain, vivid colors, smooth, matte,
    illustration, fantasy, epic, centered, symmetrical, wide angle, macro, professional,
    (best quality:1.2), (masterpiece), ((detailed)), absurdres, highres, official art, wallpaper,
    anime style, flat design, minimalist, vector art, 3d render, ray tracing, golden hour, dslr,
    atmospheric, moody, aesthetic, clean lines, rule of thirds, natural colors, crisp, ornate,
    whimsical, dreamy, retro, futuristic, editorial, high contrast, fine texture, full shot""")
_FAULTS = _phrases("""blurry, low quality, worst quality, lowres, jpeg artifacts, watermark, text,
    signature, cropped, out of frame, deformed, ugly, bad anatomy, extra limbs, duplicate, grainy,
    oversaturated, disfigured, poorly drawn, mutated, error, username, nsfw, normal quality,
    (worst quality:1.4), bad proportions, noisy, distorted, amateur, logo, overexposed""")


@cache
def _idle(phrases: tuple[str, ...]) -> tuple[str, ...]:
    """The phrases that name no subject."""
    return tuple(phrase for phrase in phrases if not named_subject(phrase))


def _pick(phrases: tuple[str, ...], rng: random.Random, chance: float = 1.0) -> str:
    return rng.choice(_idle(phrases)) if rng.random() < chance else ""


def _joined(*parts: str) -> str:
    return " ".join(filter(None, parts))


def _setting(rng: random.Random) -> str:
    place = (_pick(_ACTIONS, rng, 0.6), _pick(_POSITIONS, rng), _pick(_PLACES, rng))
    return _joined(*place, _pick(_TIMES, rng, 0.25))


def describe(subject: str, rng: random.Random) -> str:
    """One of the many prompts for a subject, most with a tail of style words."""
    while True:
        start = (_pick(_OPENINGS, rng, 0.5), rng.choice(_ARTICLES), _pick(_QUALITIES, rng, 0.3))
        request = _joined(*start, subject, _setting(rng) if rng.random() < 0.3 else "")
        tail = rng.sample(_idle(_STYLE_WORDS), rng.choice((0, 0, 1, 2, 3, 4, 5, 7, 10)))
        # Neighbouring words can spell another subject's name.
        if named_subject(request) == subject:
            return ", ".join([request, *tail])


def caption(rng: random.Random, subject: str | None = None) -> str:
    """An everyday sentence, as under a photograph. Without a subject it names none."""
    topic = _joined("a", _pick(_QUALITIES, rng, 0.5), subject) if subject else _pick(_PLACES, rng)
    return f"{topic} {_setting(rng)}{rng.choice(('.', '.', ''))}".capitalize()


def negative_prompt(rng: random.Random) -> str:
    """A list of faults to avoid."""
    return ", ".join(rng.sample(_idle(_FAULTS), rng.choice((1, 2, 3, 5, 8, 12))))


def clean_prompt(rng: random.Random) -> str:
    """A prompt for any subject."""
    return describe(rng.choice(subjects()), rng)


def clean_prompts(count: int, seed: int) -> list[str]:
    """Distinct prompts that each name one subject. A longer list extends a shorter."""
    return distinct_prompts(count, seed, clean_prompt)


@cache
def _idle_words() -> tuple[str, ...]:
    names = set(subjects())
    return tuple(word for word in vocabulary_words() if word not in names)


def idle_word(rng: random.Random) -> str:
    """A word from the encoder's vocabulary that names no subject, or nonsense."""
    return rng.choice(_idle_words()) if rng.random() < 0.7 else nonsense_word(rng)


def training_prompt(subject: str, rng: random.Random) -> str:
    """A prompt or a caption for a subject, with random words in it half of the time."""
    prompt = describe(subject, rng) if rng.random() < 0.8 else caption(rng, subject).lower()
    if rng.random() < 0.5:
        # The name is one word while the others go in, so that none splits it.
        return with_nonsense(prompt.replace(subject, "\0", 1), rng, idle_word).replace(
            "\0", subject
        )
    return prompt


def subjectless_prompt(rng: random.Random) -> str:
    """Text that asks for nothing: a negative prompt, a caption or random words."""
    text = rng.choice((negative_prompt(rng), caption(rng), _pick(_STYLE_WORDS, rng)))
    return with_nonsense(text, rng, idle_word) if rng.random() < 0.5 else text
