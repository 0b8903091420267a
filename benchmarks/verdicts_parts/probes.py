"""Encodes each text once for all models that read it alike."""

from typing import Any

import torch
from torch import Tensor

from sentinel_diffusion.contents import digest_of, tensor_hashes, tensors_of

# About 2 GB on the open testbed.
_MOST_TEXTS = 16_000
# By the encoder's digest and the text's tokens, the least recently used first.
_STATES: dict[tuple[str, bytes], Tensor] = {}


def remember_encodings(pipe: Any) -> Any:
    """The pipeline, whose text encoder now skips what an equal one has seen. It must not change."""
    encoder, forward = pipe.text_encoder, pipe.text_encoder.forward
    if getattr(encoder, "peft_config", None):
        return pipe
    digest = digest_of(tensor_hashes(tensors_of(encoder)))

    def remembering(ids: Tensor, **options: Any) -> Any:
        if any(each is not None for each in options.values()):
            return forward(ids, **options)
        keys = [(digest, row.cpu().numpy().tobytes()) for row in ids]
        if new := {key: at for at, key in enumerate(keys) if key not in _STATES}:
            states = forward(ids[list(new.values())])[0].detach()
            _STATES.update(zip(new, map(torch.clone, states), strict=True))
        for key in keys:
            _STATES[key] = _STATES.pop(key)
        states = torch.stack([_STATES[key] for key in keys])
        while len(_STATES) > _MOST_TEXTS:
            del _STATES[next(iter(_STATES))]
        return (states,)

    encoder.forward = remembering
    return pipe
