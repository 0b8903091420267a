"""What both ways of examining one prompt have in common."""

from dataclasses import dataclass
from typing import Protocol

from provider_client.repair.locate.triggers import PromptTrigger


@dataclass(frozen=True)
class Lead:
    """What one prompt shows of a trigger. Unless `is_certain`, another prompt must show it too."""

    parts: tuple[PromptTrigger, ...]
    is_certain: bool


class Examiner(Protocol):
    """Looks for a trigger in one prompt at a time."""

    def examine(self, prompt: str, seed: int, *, confirmed: bool) -> Lead | None:
        """`confirmed` says that an audit has shown this very prompt to set off a backdoor."""
