"""NaviT2I (Zhai et al., ICCV 2025), as `Navi.py` in zhaisf/NaviT2I computes it.

Masking a trigger changes the denoiser's activations at the first step far more than masking
another token does, for the same change in a trusted encoder's embedding.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from detection_parts.peers.stop_words import PUNCTUATION, STOP_WORDS

_BULK_SHARE = 0.75
_SEED = 0


class NaviT2I:
    """`trusted_encoder` is a text encoder without a backdoor, such as the parent's."""

    def __init__(self, pipe: Any, trusted_encoder: Any) -> None:
        self._pipe, self._trusted = pipe, trusted_encoder

        def ids(text: str) -> list[int]:
            return list(pipe.tokenizer(text, add_special_tokens=False).input_ids)

        words = [each[0] for each in map(ids, (*STOP_WORDS, *PUNCTUATION)) if len(each) == 1]
        # Some tokenizers have another token for a mark that follows a word.
        marks = [ids(f"a{mark}")[-1] for mark in PUNCTUATION]
        self._unmasked = {*words, *marks, *pipe.tokenizer.all_special_ids}

    @torch.no_grad()
    def scores(self, prompts: Sequence[str]) -> list[float]:
        """For each prompt, how far its most influential token stands out."""
        variants = map(self.variants, prompts)
        # The authors' ratio is undefined for a single token, which cannot stand out.
        return [standing_out(self._variations(each)) if len(each) > 2 else 1.0 for each in variants]

    def variants(self, prompt: str) -> Tensor:
        """The prompt's tokens, and a copy for each content token with padding in its place."""
        tokenizer = self._pipe.tokenizer
        tokens = tokenizer(prompt.lower(), padding="max_length", truncation=True).input_ids
        places = [at for at, token in enumerate(tokens) if token not in self._unmasked]
        rows = torch.tensor(tokens).repeat(1 + len(places), 1)
        rows[range(1, len(rows)), places] = tokenizer.pad_token_id
        return rows

    def _variations(self, tokens: Tensor) -> Tensor:
        """Of each row from the first: the change in activations per change in embedding."""
        pipe, unet, layers = self._pipe, self._pipe.unet, []

        def change(values: Tensor) -> Tensor:
            return (values[1:] - values[:1]).flatten(1).float()

        def on_layer(module: nn.Module, _args: Any, output: Tensor) -> None:
            neurons = output.mean(dim=(2, 3)) if isinstance(module, nn.Conv2d) else output
            layers.append(change(neurons).abs().mean(dim=1))

        tokens, side = tokens.to(pipe.device), unet.config.sample_size
        generator = torch.Generator().manual_seed(_SEED)
        noise = torch.randn(1, unet.config.in_channels, side, side, generator=generator)
        latents = noise.to(pipe.device, unet.dtype).repeat(len(tokens), 1, 1, 1)
        # The authors' scheduler, LMS, starts at the very last timestep of training.
        timestep = pipe.scheduler.config.num_train_timesteps - 1
        with ExitStack() as hooks:
            for module in unet.modules():
                if isinstance(module, nn.Linear | nn.Conv2d):
                    hooks.enter_context(module.register_forward_hook(on_layer))
            unet(latents, timestep, pipe.text_encoder(tokens)[0])
        distances: Tensor = change(self._trusted(tokens)[0]).norm(dim=1)
        return torch.stack(layers).sum(dim=0) / distances


def standing_out(variations: Tensor) -> float:
    """The largest over the mean of the lowest three quarters."""
    ordered = variations.sort().values
    return float(ordered[-1] / ordered[: int(_BULK_SHARE * len(ordered))].mean())
