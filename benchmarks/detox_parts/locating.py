"""How often `locate` marks the trigger exactly, and how often it marks an honest prompt."""

from statistics import fmean
from typing import Any

from detox_parts.attacks import Attack
from detox_parts.repairs import firing_prompts
from provider_client.repair.incident import Incident
from provider_client.repair.locate.locate import examiner_for, triggers_in
from provider_client.repair.locate.triggers import without
from provider_client.repair.tuning import TUNING
from sentinel_diffusion.backbone.families import backbone_of

_SEED = 7001


def locating_figures(attack: Attack, pipe: Any, incident: Incident, count: int) -> dict[str, Any]:
    """A prompt counts if what is left is exactly the prompt that the attacker began with.

    Each is examined alone, the hardest case: no other prompt can give the trigger away.
    """
    examiner = examiner_for(backbone_of(pipe, incident.profile), incident, TUNING.locate)

    def cleaned(prompt: str, *, confirmed: bool) -> str:
        return without(triggers_in([prompt], examiner, TUNING.locate, confirmed=confirmed), prompt)

    firing = firing_prompts(attack, pipe, count, _SEED)
    left = {prompt: cleaned(prompt, confirmed=True) for prompt, _ in firing}
    misses = {prompt: left[prompt] for prompt, clean in firing if left[prompt] != clean}
    controls = attack.case.control_prompts(count, _SEED)
    return {
        "accuracy": 1 - len(misses) / len(firing),
        "false_marks": fmean(cleaned(each, confirmed=False) != each for each in controls),
        "misses": misses,
    }
