"""Everything that one repair works from."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from provider_client.repair.locate.locate import find_triggers
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.settings import DetoxSettings, Sources
from provider_client.repair.training.adapters import Lora
from provider_client.repair.training.workspace import Workspace
from sentinel_core.documents.report import Window
from sentinel_core.errors import SentinelError
from sentinel_diffusion.backbone.base import Backbone


class NoTriggerError(SentinelError):
    """None of the prompts holds a trigger that can be found, so there is nothing to repair."""


@dataclass(frozen=True)
class TrainingResult:
    """A method changes the pipeline in place. `lora` is the same change, where it has one."""

    steps: int
    converged: bool | None
    lora: Lora


@dataclass(frozen=True)
class RepairJob:
    backbone: Backbone
    prompts: Sequence[str]
    window: Window
    settings: DetoxSettings
    sources: Sources
    workspace: Workspace
    autocast: torch.dtype | None

    def rng(self, purpose: str) -> random.Random:
        """A stream per purpose, so that a resumed repair draws what an unbroken one would."""
        return random.Random(f"{self.settings.seed} {purpose}")

    def generator(self, purpose: str) -> torch.Generator:
        return torch.Generator().manual_seed(self.rng(purpose).getrandbits(63))

    def in_window(self, shares: Tensor) -> Tensor:
        """Numbers from 0 to 1, as timesteps of the report's window."""
        low, high = self.window.last_timestep, self.window.first_timestep
        return low + (high - low) * shares

    def triggers(self) -> list[PromptTrigger]:
        def tick(done: int) -> None:
            self.workspace.progress("locating the trigger", done, len(self.prompts))

        found = self.workspace.value(
            "triggers",
            list[PromptTrigger],
            lambda: find_triggers(self.backbone, self.prompts, tick),
        )
        if not found:
            raise NoTriggerError(
                f"found no trigger in any of the {len(self.prompts)} flagged prompts, so they may "
                "be false alarms; if their images do show a backdoor, use the method 'paper' with "
                "a reference, which needs no trigger"
            )
        return found
