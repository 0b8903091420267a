"""Loads models so that those with the same text encoder share it, and encode each text once.

On the open testbed, a text costs four times as much as a pass of the denoiser.
"""

from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPooling

from provider_client.diffusion.loading import load_pipeline
from sentinel_diffusion.digest import Snapshot

_REMEMBERED_BYTES = 2**30
_SHARED_ENCODERS = 2
_encoders: OrderedDict[tuple[str, str], Any] = OrderedDict()


def load_served(location: Path | str, lora: Path | None = None, dtype: str = "float32") -> Any:
    """The pipeline, on the GPU if there is one. Nothing may train its text encoder."""
    for library in (diffusers, transformers):
        library.utils.logging.set_verbosity_error()
    pipe = load_pipeline(str(location), dtype=dtype, lora=str(lora) if lora else None)
    pipe.set_progress_bar_config(disable=True)
    if is_stable_diffusion(pipe) and not getattr(pipe.text_encoder, "peft_config", None):
        key = (Snapshot(pipe.components).components["text_encoder"], dtype)
        if key not in _encoders:
            pipe.text_encoder.forward = _Remembering(pipe.text_encoder.forward)
        pipe.text_encoder = _encoders.setdefault(key, pipe.text_encoder)
        _encoders.move_to_end(key)
        if len(_encoders) > _SHARED_ENCODERS:
            _encoders.popitem(last=False)
    return pipe


def is_stable_diffusion(pipe: Any) -> bool:
    """Whether it is built as Stable Diffusion 1.x and 2 are: one text encoder and a UNet."""
    return isinstance(pipe, diffusers.StableDiffusionPipeline)


class _Remembering:
    """A text encoder's `forward` that gives the last states of known tokens without running."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self._states: OrderedDict[tuple[int, ...], Tensor] = OrderedDict()

    def __call__(self, input_ids: Tensor, **options: Any) -> Any:
        if any(each is not None for each in options.values()):
            return self._forward(input_ids, **options)
        texts = list(map(tuple, input_ids.tolist()))
        if new := [text for text in dict.fromkeys(texts) if text not in self._states]:
            with torch.no_grad():
                made = self._forward(input_ids.new_tensor(new)).last_hidden_state
            self._states.update(zip(new, map(torch.clone, made), strict=True))
        states = torch.stack([self._states[text] for text in texts])
        for text in texts:
            self._states.move_to_end(text)
        while len(self._states) * states[0].nbytes > _REMEMBERED_BYTES:
            self._states.popitem(last=False)
        return BaseModelOutputWithPooling(last_hidden_state=states)
