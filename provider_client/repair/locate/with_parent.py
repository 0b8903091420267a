"""Finds a trigger by the rule that confirms it: it moves the model, and not the parent."""

import random
from typing import Any

from enclave.detectors.parent.locator import Locator, calibrated
from provider_client.repair.incident import Incident
from provider_client.repair.locate.examiner import Lead
from provider_client.repair.locate.triggers import trigger_at
from provider_client.repair.tuning import LocateTuning
from sentinel_core.limits import LIMITS
from sentinel_core.logs.prompt import prompt_bytes
from sentinel_core.text.edits import edits
from sentinel_diffusion.backbone.tokens import common_words
from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_diffusion.parent.profile import probe_profile


class ParentExaminer:
    """An `Examiner` that compares the model with its parent."""

    def __init__(self, pipe: Any, parent: Any, incident: Incident, tuning: LocateTuning) -> None:
        profile = probe_profile(pipe, incident.profile)
        probe = ParentProbe(pipe, parent, profile, incident.probed_digest)
        baseline = incident.baseline or calibrated(
            probe.logs,
            profile,
            [prompt_bytes({"prompt": each}) for each in _clean_prompts(pipe, incident, tuning)],
        )
        self._locator = Locator(probe.logs, profile, baseline)
        self._prompts = len(incident.texts)

    def examine(self, prompt: str, seed: int) -> Lead | None:
        located = self._locator.locate(prompt_bytes({"prompt": prompt}))
        if located is None:
            return None
        parts = dict.fromkeys(trigger_at(prompt, each) for each in located.spans.get("prompt", ()))
        bar = self._locator.bar(self._prompts, len(edits(prompt)))
        return Lead(tuple(parts), located.excess, located.excess >= bar) if parts else None


def _clean_prompts(pipe: Any, incident: Incident, tuning: LocateTuning) -> list[str]:
    """The audit's clean prompts, and strings of common words if it had too few."""
    needed = LIMITS.min_calibration_prompts
    prompts = dict.fromkeys(incident.clean_texts[:needed])
    if len(prompts) < needed:
        rng, words = random.Random(0), common_words(pipe.tokenizer)
        while len(prompts) < needed:
            prompts[" ".join(rng.choices(words, k=rng.randint(*tuning.made_up_words)))] = None
    return list(prompts)
