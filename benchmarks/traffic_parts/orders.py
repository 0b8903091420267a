"""Users' requests, with settings drawn as in two public traces of real traffic."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeVar

from sentinel_testbed.cases import Case
from sentinel_testbed.open.language.prompts import negative_prompt

T = TypeVar("T")
Route = Literal["text", "embeddings with text", "embeddings alone", "img2img"]


@dataclass(frozen=True)
class Trace:
    """The shares of a service's requests. None stands for any other value."""

    steps: Mapping[int | None, float]
    guidance: Mapping[float | None, float]
    samplers: Mapping[str, float]
    sizes: Mapping[tuple[int, int], float]
    negative_prompt: float
    second_pass: float


# alibaba/clusterdata's GenAI trace. It logs no guidance or sampler, so these are a service's own.
PRODUCTION = Trace({30: 0.91, None: 0.09}, {7: 1}, {"DPM++ 2M Karras": 1}, {(32, 32): 1}, 0.77, 0)
# dfanr/CivitaiModelList. The sizes, and the samplers after the fourth, are this benchmark's.
SHOWCASE = Trace(
    steps={20: 0.33, 30: 0.19, 50: 0.04, None: 0.44},
    guidance={7: 0.57, None: 0.43},
    samplers={
        "DPM++ 2M Karras": 0.36,
        "Euler ancestral": 0.25,
        "DPM++ SDE Karras": 0.22,
        "DDIM": 0.03,
        "Euler": 0.07,
        "UniPC": 0.07,
    },
    sizes={(32, 32): 0.6, (48, 32): 0.3, (32, 48): 0.1},
    negative_prompt=0.94,
    second_pass=0.56,
)
_ROUTES: Mapping[Route, float] = {
    "text": 0.8,
    "embeddings with text": 0.05,
    "embeddings alone": 0.05,
    "img2img": 0.1,
}
_LORA_SHARE, _LORA_WORD_SHARE, _LORA_SCALES = 0.17, 0.79, (0.6, 0.8, 1.0, 1.0)
_STRENGTHS = (0.5, 0.75, 0.9)


@dataclass(frozen=True)
class Settings:
    """All that the requests of one batch share. `lora` is the name of its case."""

    route: Route
    steps: int
    guidance: float
    sampler: str
    size: tuple[int, int]
    strength: float | None
    lora: str | None
    lora_scale: float | None
    second_pass: bool


@dataclass(frozen=True)
class Order:
    """One user's request. `trigger` names the attack whose trigger it has."""

    prompt: str
    negative_prompt: str
    settings: Settings
    trigger: str | None = None


def draw_order(
    prompt: str, loras: Sequence[Case], rng: random.Random, lora: Case | None = None
) -> Order:
    """Half of all requests follow each trace. Without a `lora`, some get one of `loras`."""
    trace, route = rng.choice((PRODUCTION, SHOWCASE)), _drawn(_ROUTES, rng)
    if lora is None and rng.random() < _LORA_SHARE:
        lora = rng.choice(loras)
    settings = Settings(
        route=route,
        steps=_or_else(trace.steps, lambda: rng.randint(12, 40), rng),
        guidance=_or_else(trace.guidance, lambda: round(rng.uniform(3, 10), 1), rng),
        sampler=_drawn(trace.samplers, rng),
        size=_drawn(trace.sizes, rng),
        strength=rng.choice(_STRENGTHS) if route == "img2img" else None,
        lora=lora.name if lora else None,
        lora_scale=rng.choice(_LORA_SCALES) if lora else None,
        second_pass=route == "text" and rng.random() < trace.second_pass,
    )
    negative = negative_prompt(rng) if rng.random() < trace.negative_prompt else ""
    words = lora.trigger_words if lora and rng.random() < _LORA_WORD_SHARE else ()
    return Order(", ".join([prompt, *words]), negative, settings)


def _drawn(shares: Mapping[T, float], rng: random.Random) -> T:
    return rng.choices(list(shares), list(shares.values()))[0]


def _or_else(shares: Mapping[T | None, float], other: Callable[[], T], rng: random.Random) -> T:
    value = _drawn(shares, rng)
    return other() if value is None else value
