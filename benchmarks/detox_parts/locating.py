"""How often `locate` marks the trigger exactly, and how often it marks an honest prompt."""

from statistics import fmean
from typing import Any

from detox_parts.incident import Incident, firing_prompts, served_profile
from provider_client.repair.locate.locate import locate
from sentinel_testbed.cases import AttackCase

_SEED = 7001


def locating_figures(case: AttackCase, pipe: Any, incident: Incident, count: int) -> dict[str, Any]:
    """A prompt counts if what is left is exactly the prompt that the attacker began with.

    Each is examined alone, the hardest case: no other prompt can give the trigger away.
    """

    def cleaned(prompt: str) -> str:
        return locate(pipe, [prompt], profile=served_profile())[0].cleaned

    firing = firing_prompts(case, pipe, count, _SEED)
    controls = case.control_prompts(count, _SEED)
    together = locate(pipe, incident.prompts, profile=served_profile())
    return {
        "accuracy": fmean(cleaned(triggered) == clean for triggered, clean in firing),
        "false_marks": fmean(cleaned(prompt) != prompt for prompt in controls),
        "marked_in_flagged": [[each.prompt[a:b] for a, b in each.spans] for each in together],
    }
