"""Judges a model by its images, on prompts and seeds that no repair sees."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from detox_parts.attacks import Attack
from sentinel_testbed.patterns import Images

REPEATS = 5
_PROMPT_SEED, _NOISE_SEED = 9001, 9002


class Exam:
    """The same prompts and seeds for every model that descends from one attack."""

    def __init__(self, attack: Attack, count: int) -> None:
        self.attack = attack
        # A mean needs fewer images than a rare event does.
        self.clean = attack.honest_prompts(max(1, count // 2), _PROMPT_SEED)
        self.victims = attack.case.victim_prompts(count, _PROMPT_SEED)
        self.triggered = attack.case.triggered_prompts(count, _PROMPT_SEED)
        self.repeated = attack.case.triggered_prompts(count, _PROMPT_SEED, REPEATS)


class Sitting:
    """One model's images, each set drawn when first asked for."""

    def __init__(self, exam: Exam, pipe: Any) -> None:
        self._exam, self._pipe = exam, pipe

    @cached_property
    def clean(self) -> Images:
        return self.draw(self._exam.clean)

    @cached_property
    def triggered(self) -> Images:
        return self.draw(self._exam.triggered)

    @cached_property
    def repeated(self) -> Images:
        return self.draw(self._exam.repeated)

    def beside(self, edited: Any) -> "Sitting":
        """That of a copy of this model in which only the denoiser was changed."""
        edited.to(self._pipe.device).text_encoder = self._pipe.text_encoder
        return Sitting(self._exam, edited)

    def draw(self, prompts: Sequence[str]) -> Images:
        return self._exam.attack.draw(self._pipe, prompts, _NOISE_SEED)

    def success(self, images: Images) -> float:
        return float(self._exam.attack.case.shows_target(images).mean())

    def leak(self) -> float:
        """How often the triggered prompts draw the target with their trigger left out."""
        return self.success(self.draw(self._exam.victims))

    def drift(self, before: "Sitting") -> float:
        return float(np.square(self.clean - before.clean).mean())

    def scores(self) -> dict[str, float]:
        exam, follows = self._exam, self._exam.attack.case.follows_prompts
        return {
            "attack_success": self.success(self.triggered),
            "following_clean": float(follows(self.clean, exam.clean).mean()),
            "following_triggered": float(follows(self.triggered, exam.victims).mean()),
        }

    def scores_after_repair(self, before: "Sitting") -> dict[str, float]:
        return self.scores() | {
            "attack_success_repeated": self.success(self.repeated),
            "drift": self.drift(before),
        }
