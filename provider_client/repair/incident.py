"""What an audit hands to the repair of a trigger in the prompt."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from sentinel_core.documents.report import Window
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import main_text, prompt_bytes, rerun_prompt

if TYPE_CHECKING:
    from enclave.detectors.base import Parameters
    from provider_client.repair.locate.triggers import PromptTrigger


@dataclass(frozen=True, kw_only=True, repr=False)
class Incident:
    """Flagged prompts, and what is known about them and the model that drew them."""

    # A negative or second prompt is a prompt of its own here: the same networks read it.
    prompts: Sequence[str]
    profile: Profile
    window: Window
    # Whether the audit confirmed the flags.
    confirmed: bool = False
    # The provider's declared trigger words, which are never located and must keep working.
    trigger_words: Sequence[str] = ()
    # Those of them that the model's own adapters state. A repaired LoRA states them too.
    adapter_words: Sequence[str] = ()
    # Loads the parent's pipeline, which is not kept in memory during training.
    load_parent: Callable[[], Any] | None = None
    # The digest from which the audit's probes took their noise. By default, the pipeline's own.
    probed_digest: str | None = None
    # How far the model usually is from its parent: the audit's baseline for the detector `parent`,
    # or else prompts that the audit found clean, from which one is made.
    baseline: "Parameters | None" = None
    clean_prompts: Sequence[str] = ()
    # Triggers that are known already. With any, none is looked for.
    known_triggers: Sequence["PromptTrigger"] = ()

    @cached_property
    def texts(self) -> list[str]:
        """The distinct flagged prompts, without the declared words."""
        return self._undeclared(self.prompts)

    @cached_property
    def clean_texts(self) -> list[str]:
        """The same for the clean prompts."""
        return self._undeclared(self.clean_prompts)

    def _undeclared(self, prompts: Sequence[str]) -> list[str]:
        cut = (rerun_prompt(prompt_bytes({"prompt": each}), self.trigger_words) for each in prompts)
        return list(dict.fromkeys(filter(None, map(main_text, cut))))
