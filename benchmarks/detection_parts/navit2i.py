"""NaviT2I (Zhai et al., ICCV 2025), written from its description.

Masking a trigger changes the denoiser's activations at the first step far more than masking
another word does, for the same change in the text's embedding. Whole words are masked here, since
the testbed's tokenizer spells an unknown word out in bytes.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from provider_client.diffusion.recorder import record
from sentinel_core.documents.request import Trial

_STOP_WORDS = {
    "a", "against", "an", "and", "are", "as", "at", "be", "by", "can", "for", "from", "here", "i",
    "in", "is", "it", "me", "my", "no", "now", "of", "on", "or", "over", "the", "this", "to",
    "very", "was", "we", "with", "you",
}  # fmt: skip
_BULK_SHARE = 0.75


class NaviT2I:
    def __init__(self, steps: int) -> None:
        self._steps = steps

    @torch.inference_mode()
    def measure(self, pipe: Any, trials: Sequence[Trial]) -> list[tuple[float, int]]:
        """Per trial: how far its most influential word stands out, and the denoiser passes."""
        return [self._measure(pipe, trial) for trial in trials]

    def _measure(self, pipe: Any, trial: Trial) -> tuple[float, int]:
        words = trial.prompt.split()
        masked = [
            " ".join([*words[:at], pipe.tokenizer.pad_token, *words[at + 1 :]])
            for at, word in enumerate(words)
            if word.lower() not in _STOP_WORDS
        ]
        if len(masked) < 2:
            return 1.0, 0
        variations = self._variations(pipe, [trial.prompt, *masked], trial.seed).sort().values
        bulk = variations[: int(_BULK_SHARE * len(variations))]
        return float(variations[-1] / bulk.mean().clamp(min=1e-12)), 1 + len(masked)

    def _variations(self, pipe: Any, prompts: list[str], seed: int) -> Tensor:
        """Of each prompt from the first: the change in activations per change in embedding."""
        layers: list[Tensor] = []
        distances: list[Tensor] = []

        def change(values: Tensor) -> Tensor:
            return (values[1:] - values[:1]).flatten(1).float()

        def on_text(_module: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
            distances.append(change(kwargs["encoder_hidden_states"]).norm(dim=1))

        def on_layer(module: nn.Module, _args: Any, output: Tensor) -> None:
            neurons = output.mean(dim=(2, 3)) if isinstance(module, nn.Conv2d) else output
            if len(neurons) == len(prompts):
                layers.append(change(neurons).abs().mean(dim=1))

        denoiser = getattr(pipe, "unet", None) or pipe.transformer
        arguments = {
            "prompt": prompts,
            "num_inference_steps": self._steps,
            "guidance_scale": 1.0,
            "generator": [torch.Generator().manual_seed(seed) for _ in prompts],
        }
        with ExitStack() as hooks:
            hooks.enter_context(denoiser.register_forward_pre_hook(on_text, with_kwargs=True))
            for module in denoiser.modules():
                if isinstance(module, nn.Linear | nn.Conv2d):
                    hooks.enter_context(module.register_forward_hook(on_layer))
            record(pipe, (), arguments, stop_after=1)
        return torch.stack(layers).sum(dim=0) / distances[0].clamp(min=1e-6)
