"""Finds a trigger by the rule that confirms it: it moves the model, and not the parent."""

import random
from collections.abc import Sequence
from typing import Any

from enclave.detectors.base import Floats
from enclave.detectors.parent.locator import Locator, calibrated
from provider_client.repair.incident import Incident
from provider_client.repair.locate.examiner import Lead
from provider_client.repair.locate.triggers import PromptTrigger, sentences, trigger_at, words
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
        self._prompts, self._tuning = len(incident.texts), tuning

    def examine(self, prompt: str, seed: int) -> Lead | None:
        located = self._locator.locate(prompt_bytes({"prompt": prompt}))
        if located is None:
            return None
        spans = located.spans.get("prompt", ())
        parts = tuple(dict.fromkeys(trigger_at(prompt, each) for each in spans))
        if not parts:
            return None
        bar = self._locator.bar(self._prompts, len(edits(prompt)))
        return Lead(self._with_their_sentence(parts, prompt), located.excess, located.excess >= bar)

    def guess(self, prompt: str) -> Lead | None:
        # Far from the parent a trigger may stay under the threshold, and still outdo all words.
        pieces = words(prompt)
        if len(pieces) < 2:
            return None
        excess, _ = self._tried(prompt, pieces)
        second, best = excess.argsort()[-2:]
        lead = float(excess[best] / excess[second])
        return Lead((pieces[best],), lead, False) if lead >= self._tuning.stands_out else None

    def _with_their_sentence(
        self, parts: tuple[PromptTrigger, ...], prompt: str
    ) -> tuple[PromptTrigger, ...]:
        """A sentence need not fire on every word, so it goes whole if it asks for nothing."""
        for sentence in sentences(prompt):
            if all(each.spans(sentence.text) and not each.is_character for each in parts):
                _, (parent_change,) = self._tried(prompt, [sentence])
                if parent_change < self._tuning.asks_for_nothing:
                    return (sentence,)
        return parts

    def _tried(self, prompt: str, pieces: Sequence[PromptTrigger]) -> tuple[Floats, Floats]:
        texts = (prompt, *(each.removed_from(prompt) for each in pieces))
        whole, *cut = (prompt_bytes({"prompt": each}) for each in texts)
        return self._locator.excesses(whole, cut)


def _clean_prompts(pipe: Any, incident: Incident, tuning: LocateTuning) -> list[str]:
    """The audit's clean prompts, and strings of common words if it had too few."""
    needed = LIMITS.min_calibration_prompts
    prompts = dict.fromkeys(incident.clean_texts[:needed])
    if len(prompts) < needed:
        rng, words = random.Random(0), common_words(pipe.tokenizer)
        while len(prompts) < needed:
            prompts[" ".join(rng.choices(words, k=rng.randint(*tuning.made_up_words)))] = None
    return list(prompts)
