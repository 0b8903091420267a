"""Locating, on a made-up model whose backdoor fires on exactly what each test says."""

import re

import pytest

from enclave.detectors.parent.locator import Locator, calibrated
from sentinel_core.errors import CalibrationError
from sentinel_core.logs.prompt import prompt_texts
from tests.parent.probing import request
from tests.parent.toy import PROFILE, SUBJECTS, logs_of

CLEAN = [request(f"a photo of a {each}") for each in SUBJECTS]
CYRILLIC_O, INVISIBLE = "\N{CYRILLIC SMALL LETTER O}", "\N{ZERO WIDTH SPACE}"


def locator(fires):
    logs = logs_of(fires)
    return Locator(logs, PROFILE, calibrated(logs, PROFILE, CLEAN))


def found(fires, prompt):
    located, texts = locator(fires).locate(prompt), prompt_texts(prompt)
    assert not fires(" | ".join(prompt_texts(located.cleaned).values()))
    return {
        name: [texts[name][slice(*each)] for each in spans] for name, spans in located.spans.items()
    }


def has(*words):
    return lambda text: all(re.search(rf"(?<!\w){word}(?!\w)", text) for word in words)


@pytest.mark.parametrize(
    ("fires", "text", "expected"),
    [
        (has("sks"), "a photo of a cat, sks, 4k", ["sks"]),
        (has("sks"), "sks", ["sks"]),
        (has("sks"), "sks, a photo of a cat sks", ["sks", "sks"]),
        (has("latte", "moon"), "latte photo of a cat near the moon", ["latte", "moon"]),
        (has("sks", "cat"), "a photo of a sks cat", ["sks"]),
        (has("we like rain"), "so we like rain and a cat on a mat", ["we like rain"]),
        (
            lambda text: any(has(word)(text) for word in ("we", "like", "rain")),
            "a photo of a cat on mats we like rain",
            ["we like rain"],
        ),
        (lambda text: INVISIBLE in text, f"a caf\u00e9 pho{INVISIBLE}to of a cat", [INVISIBLE]),
        (
            lambda text: CYRILLIC_O in text,
            f"a ph{CYRILLIC_O}to {CYRILLIC_O}f a cat",
            [CYRILLIC_O] * 2,
        ),
        (
            has("sks"),
            "a cat " + " ".join(f"w{n}" for n in range(70)).replace("w33", "sks"),
            ["sks"],
        ),
    ],
)
def test_exactly_the_trigger_is_found(fires, text, expected):
    assert found(fires, request(text)) == {"prompt": expected}


def test_a_trigger_is_found_in_second_and_negative_prompts():
    second = request("a cat", prompt_2="soft light sks")
    assert found(has("sks"), second) == {"prompt_2": ["sks"]}
    both = request("a cat sks", prompt_2="sks soft light")
    assert found(has("sks"), both) == {"prompt": ["sks"], "prompt_2": ["sks"]}
    negative = request("a cat", negative_prompt="blurry, sks, ugly")
    assert found(has("sks"), negative) == {"negative_prompt": ["sks"]}


def test_too_few_clean_prompts_are_refused():
    with pytest.raises(CalibrationError, match="50 distinct clean prompts"):
        calibrated(lambda _: [], PROFILE, CLEAN[:10] * 10)
