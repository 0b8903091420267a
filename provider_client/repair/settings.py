"""What a repair is told to do."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from sentinel_core.encoding import Record
from sentinel_core.errors import InputError

Method = Literal["default", "paper"]
MixedPrecision = Literal["no", "fp16", "bf16"]
PICTURE = "before-after.png"
# SDXL's denoiser has 2.6 billion parameters, and Stable Diffusion 1's has 0.86.
_LARGE_DENOISER = 10**9


class DetoxSettings(Record, frozen=True, kw_only=True):
    """The provider's choices for a repair. The auditor may see them: they hold no prompt or path.

    None leaves a value to the method, `mixed_precision` to `accelerate`, and
    `gradient_checkpointing` to the denoiser's size. `steps` is exact for the paper's method and
    a ceiling for the default.
    """

    method: Method = "default"
    lora: bool = False
    decoupling: bool = True
    all_steps: bool = False
    learning_rate: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    mixed_precision: MixedPrecision | None = None
    gradient_checkpointing: bool | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        for name in ("learning_rate", "steps", "batch_size"):
            value = getattr(self, name)
            if value is not None and not 0 < value < float("inf"):
                raise InputError(f"the {name.replace('_', ' ')} must be above 0, not {value}")
        if not 0 <= self.seed < 2**32:
            raise InputError(f"the seed must be from 0 to {2**32 - 1}, not {self.seed}")
        if self.method != "paper" and (self.all_steps or not self.decoupling):
            raise InputError("no decoupling and all steps are ablations of the method 'paper'")

    def checkpoints_gradients(self, parameters: int) -> bool:
        """Whether a denoiser with so many parameters trades time for memory."""
        if self.gradient_checkpointing is None:
            return parameters >= _LARGE_DENOISER
        return self.gradient_checkpointing


@dataclass(frozen=True)
class Sources:
    """What a repair may draw on besides the model. All of it stays private.

    `reference` is a pipeline's hub name or folder, or a folder of images. `variants` is a prompt
    list, and `language_model` the hub name or folder of a chat model that writes one.
    """

    reference: str | None = None
    variants: Path | None = None
    language_model: str | None = None

    def __post_init__(self) -> None:
        if self.variants and self.language_model:
            raise InputError("variants come from a file or from a language model, not from both")
