"""What a pipeline call says about its images. The scheduler sees none of it."""

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from blake3 import blake3

from sentinel_core.limits import LIMITS
from sentinel_core.logs.profile import Sampler
from sentinel_core.logs.prompt import SHORTENED, prompt_bytes
from sentinel_diffusion.contents import raw_bytes
from sentinel_diffusion.settings import call_signature, changed_config, plain

_ALWAYS_RECORDED = {"num_inference_steps", "guidance_scale"}
_SCHEDULES = {"sigmas", "timesteps"}
_WITHOUT_EFFECT = {"batch_size", "callback_steps", "num_images_per_prompt", "return_dict"}
# Far more than any text encoder reads.
_KEPT_CHARACTERS = 4096


class PipelineCall:
    def __init__(self, pipe: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self._pipe = pipe
        self._signature = call_signature(pipe)
        bound = self._signature.bind(pipe, *args, **kwargs)
        bound.apply_defaults()
        self._arguments = dict(list(bound.arguments.items())[1:])

    def sampler(self, scheduler: Any, shape: Sequence[int]) -> Sampler:
        """Holds numbers and names only, since the auditor gets to see it."""
        arguments = {
            name: plain(value)
            for name, value in self._arguments.items()
            if name not in _WITHOUT_EFFECT
            and not _is_opaque(name)
            and _is_numeric(plain(value) if name in _SCHEDULES else value)
            and (
                name in _ALWAYS_RECORDED
                or plain(value) != plain(self._signature.parameters[name].default)
            )
        }
        return Sampler(
            pipeline=type(self._pipe).__name__,
            takes_prompt="prompt" in self._arguments,
            scheduler=type(scheduler).__name__,
            scheduler_config=changed_config(scheduler),
            arguments=arguments | self._size(shape),
            opaque_inputs=tuple(sorted(self._opaque_inputs())),
        )

    def prompts(self, rows: int) -> list[bytes]:
        """Hashes stand in for images and embeddings, so that only true repeats count once."""
        columns = {
            name: [_fingerprint(each) for each in _per_image(value)]
            for name, value in self._opaque_inputs().items()
        }
        for name, value in self._arguments.items():
            if self._is_text(name, value):
                columns[name] = _per_image(value)
        return [
            _bounded({name: texts[row * len(texts) // rows] for name, texts in columns.items()})
            for row in range(rows)
        ]

    def seeds(self, rows: int) -> list[int | None]:
        """Known only where each image has a generator of its own."""
        generators = self._arguments.get("generator")
        generators = generators if isinstance(generators, list) else [generators]
        if len(generators) != rows or not _is_list_of(generators, torch.Generator):
            return [None] * rows
        return [generator.initial_seed() for generator in generators]

    def _is_text(self, name: str, value: object) -> bool:
        if isinstance(value, str) and not value:
            # Pipelines take any other empty text for none, unless it stands in a list.
            return name == "negative_prompt" and self._signature.parameters[name].default is None
        return "prompt" in name and (isinstance(value, str) or _is_list_of(value, str))

    def _opaque_inputs(self) -> dict[str, Any]:
        return {
            name: value
            for name, value in self._arguments.items()
            if value is not None
            and (_is_opaque(name) or ("image" in name and not _is_numeric(value)))
        }

    def _size(self, shape: Sequence[int]) -> dict[str, int]:
        """Spelt out, so that asking for the default size gives the same profile as not asking."""
        if "height" not in self._arguments:
            return {}
        scale = getattr(self._pipe, "vae_scale_factor", 1)
        if len(shape) >= 3:
            return {"height": shape[-2] * scale, "width": shape[-1] * scale}
        default = getattr(self._pipe, "default_sample_size", 0) * scale
        return {side: int(self._arguments[side] or default) for side in ("height", "width")}


def _is_opaque(name: str) -> bool:
    return name == "class_labels" or "embeds" in name


def _per_image(value: Any) -> list[Any]:
    is_batch = isinstance(value, list | tuple | torch.Tensor | np.ndarray)
    return (list(value) if is_batch else [value]) or [""]


def _fingerprint(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return blake3(raw_bytes(value)).hexdigest()
    if isinstance(value, list | tuple):
        value = [_fingerprint(each) for each in value]
    return blake3(np.asarray(value).tobytes()).hexdigest()


def _bounded(texts: dict[str, str]) -> bytes:
    """A user's padding must neither stop an audit nor put a trigger beyond confirmation."""
    even_empty = texts.keys() - {"prompt"}
    prompt = prompt_bytes(texts, even_empty=even_empty)
    if len(prompt) <= LIMITS.prompt_bytes:
        return prompt
    kept = {name: " ".join(text.split())[:_KEPT_CHARACTERS] for name, text in texts.items()}
    return prompt_bytes(kept | {SHORTENED: "yes"}, even_empty=even_empty)


def _is_numeric(value: object) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(map(_is_numeric, value))
    return isinstance(value, Real)


def _is_list_of(value: object, kind: type) -> bool:
    return (
        isinstance(value, list | tuple)
        and bool(value)
        and all(isinstance(each, kind) for each in value)
    )
