"""What both ways of examining one prompt have in common."""

from dataclasses import dataclass
from typing import Protocol

from provider_client.repair.locate.triggers import PromptTrigger


@dataclass(frozen=True)
class Lead:
    """What one prompt shows of a trigger. Unless `is_certain`, it needs further evidence.

    `strength` ranks the leads of one examiner.
    """

    parts: tuple[PromptTrigger, ...]
    strength: float
    is_certain: bool


class Examiner(Protocol):
    """Looks for a trigger in one prompt at a time."""

    def examine(self, prompt: str, seed: int) -> Lead | None:
        """None if the prompt looks honest."""

    def guess(self, prompt: str) -> Lead | None:
        """The word that stands out in a prompt that looks honest, but is known not to be."""
