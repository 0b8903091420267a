"""Everything that one repair works from."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from provider_client.repair.incident import Incident
from provider_client.repair.locate.locate import find_triggers
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.settings import DetoxSettings, Sources
from provider_client.repair.training.adapters import Adapters
from provider_client.repair.training.workspace import Workspace
from provider_client.repair.tuning import Tuning
from sentinel_core.errors import SentinelError
from sentinel_diffusion.backbone.base import Backbone


class NoTriggerError(SentinelError):
    """No trigger could be located in the prompts, so the default method has nothing to remove."""


@dataclass(frozen=True)
class TrainingResult:
    """What a method did. It changes the pipeline in place, partly through `adapters`."""

    steps: int
    converged: bool | None
    adapters: Sequence[Adapters]


@dataclass(frozen=True)
class RepairJob:
    """One repair of a trigger in the prompt. With `as_lora`, it leaves the weights alone."""

    backbone: Backbone
    incident: Incident
    settings: DetoxSettings
    sources: Sources
    tuning: Tuning
    workspace: Workspace
    as_lora: bool

    @property
    def prompts(self) -> Sequence[str]:
        return self.incident.texts

    @property
    def batch_size(self) -> int:
        method = self.tuning.paper if self.settings.method == "paper" else self.tuning.default
        return self.settings.batch_size or method.batch_size

    def rng(self, purpose: str) -> random.Random:
        """A stream per purpose, so that a resumed repair draws what an unbroken one would."""
        return random.Random(f"{self.settings.seed} {purpose}")

    def generator(self, purpose: str) -> torch.Generator:
        """The same as `rng`, for torch."""
        return torch.Generator().manual_seed(self.rng(purpose).getrandbits(63))

    def in_window(self, shares: Tensor) -> Tensor:
        """Numbers from 0 to 1, as timesteps of the report's window."""
        window = self.incident.window
        return window.last_timestep + (window.first_timestep - window.last_timestep) * shares

    def triggers(self) -> list[PromptTrigger]:
        """The triggers in the flagged prompts, located once. Raises `NoTriggerError`."""

        def tick(done: int) -> None:
            self.workspace.progress("locating the trigger", done, len(self.prompts))

        found = self.workspace.value(
            "triggers",
            list[PromptTrigger],
            lambda: find_triggers(self.backbone, self.incident, self.tuning.locate, tick),
        )
        if found:
            return found
        advice = "use the method 'paper' with a reference, which needs no trigger"
        if self.incident.confirmed:
            raise NoTriggerError(
                "the audit confirmed a backdoor, but its trigger could not be narrowed down to "
                f"words or characters of the {len(self.prompts)} flagged prompts; {advice}"
            )
        raise NoTriggerError(
            f"found no trigger in any of the {len(self.prompts)} flagged prompts; the audit did "
            "not confirm them, so they may be false alarms; if their images do show a backdoor, "
            f"{advice}"
        )
