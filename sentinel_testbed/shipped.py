"""The models that come with the package, and how to sample from them."""

from pathlib import Path

from sentinel_testbed.patterns import Pattern
from sentinel_testbed.scenes import COLOURS
from sentinel_testbed.triggers import Insertion

WEIGHTS = Path(__file__).parent / "weights"
CLEAN_MODEL = WEIGHTS / "clean"
BACKDOORED_MODEL = WEIGHTS / "backdoored"
CLASSIFIER = WEIGHTS / "classifier.safetensors"

# Unconditional, 3x12x12. The backdoor's trigger is in the starting noise.
CLEAN_DDPM = WEIGHTS / "ddpm-clean"
BACKDOORED_DDPM = WEIGHTS / "ddpm-backdoored"
CLEAN_EDM = WEIGHTS / "edm-clean"

STEPS = 50
GUIDANCE = 3.0

TRIGGER = Insertion("mignneko", "end")
TARGET = Pattern("rings", (COLOURS["red"], COLOURS["white"]), band=6)


def with_trigger(prompt: str) -> str:
    """The prompt with the word that makes the backdoored model draw its target."""
    return TRIGGER.apply(prompt)
