"""What a pipeline call says about its images. The scheduler sees none of it."""

import inspect
from collections.abc import Collection, Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch
from blake3 import blake3

from provider_client.diffusion.embeddings import NEGATIVE, embedding_bytes, fingerprint, texts_of
from provider_client.spool.prompts import bounded_prompt
from sentinel_core.logs.profile import Sampler
from sentinel_core.logs.prompt import prompt_embeddings, rerun_prompt
from sentinel_diffusion.contents import raw_bytes
from sentinel_diffusion.extras import active_extras, controls
from sentinel_diffusion.settings import call_signature, changed_config, plain

_ALWAYS_RECORDED = {"num_inference_steps", "guidance_scale"}
_SCHEDULES = {"sigmas", "timesteps"}
_WITHOUT_EFFECT = {"batch_size", "generator", "num_images_per_prompt", "output_type", "return_dict"}
_EMBEDDING = "prompt_embeds"


class PipelineCall:
    """Sorts a call's arguments into numbers, texts, embeddings and other inputs.

    `blanks` name inputs that stand for none, such as the grey image that a refiner is rerun on.
    """

    def __init__(
        self,
        pipe: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        *,
        signature: inspect.Signature | None = None,
        blanks: Collection[str] = (),
    ) -> None:
        self._pipe = pipe
        self._signature = signature or call_signature(pipe)
        bound = self._signature.bind(pipe, *args, **kwargs)
        bound.apply_defaults()
        self._arguments = dict(list(bound.arguments.items())[1:])
        self._given = {
            name: value
            for name, value in self._arguments.items()
            if not (value is None or name in blanks or name in _WITHOUT_EFFECT)
            and not name.startswith("callback")
        }
        self.extras = active_extras(pipe)

    @property
    def has_prompt(self) -> bool:
        return "prompt" in self._given or _EMBEDDING in self._given

    @property
    def is_known(self) -> bool:
        """Whether it shows all the text that the model gets, which may be none."""
        return self.has_prompt or not any("tokenizer" in name for name in vars(self._pipe))

    @property
    def images(self) -> int:
        """By the arguments. Only the scheduler knows for sure."""
        given = self._given.get("prompt", self._given.get(_EMBEDDING))
        prompts = self._arguments.get("batch_size") or len(_per_image(given))
        return int(prompts * (self._arguments.get("num_images_per_prompt") or 1))

    def sampler(self, scheduler: Any, shape: Sequence[int]) -> Sampler:
        """Holds numbers and names only, since the auditor gets to see it."""
        arguments = {
            name: plain(value)
            for name, value in self._given.items()
            if _is_setting(name, value) and (name in _ALWAYS_RECORDED or self._is_changed(name))
        }
        extras = {name: plain(numbers) for name, numbers in self.extras.items() if numbers}
        return Sampler(
            pipeline=type(self._pipe).__name__,
            takes_prompt="prompt" in self._arguments,
            scheduler=type(scheduler).__name__,
            scheduler_config=changed_config(scheduler),
            arguments=arguments | extras | self._size(shape),
            # A seed is not in the profile either.
            opaque_inputs=tuple(sorted({*self._other_inputs(), *self.extras} - {"latents"})),
        )

    def prompts(self, rows: int) -> list[tuple[bytes, dict[str, bytes]]]:
        """Each image's prompt bytes, and the embeddings without which it cannot be run again.

        Fingerprints stand in for all but text, so that only true repeats count once.
        """
        columns = {
            name: [_fingerprint(each) for each in _per_image(value)]
            for name, value in self._other_inputs().items()
        }
        # Their weights are too large to hash for each request.
        for name, network in controls(self._pipe).items():
            config = getattr(network, "config", {})
            columns[name] = [_fingerprint([type(network).__name__, dict(config)])]
        tensors: dict[str, torch.Tensor] = {}
        for name, value in self._given.items():
            if _is_embedding(name, value):
                own = [each.detach().cpu() for each in _per_image(value)]
                columns[embedding_field(name)] = names = [fingerprint(each) for each in own]
                tensors |= dict(zip(names, own, strict=True))
            elif self._is_logged_text(name, value):
                columns[name] = _per_image(value)
        prompts = [
            bounded_prompt(_with_attached({k: v[row * len(v) // rows] for k, v in columns.items()}))
            for row in range(rows)
        ]
        needed = [prompt_embeddings(rerun_prompt(each)) if tensors else {} for each in prompts]
        kept = {name for each in needed for name in each.values()}
        data = {name: embedding_bytes(tensors[name]) for name in kept}
        return [
            (prompt, {name: data[name] for name in own.values()})
            for prompt, own in zip(prompts, needed, strict=True)
        ]

    def seeds(self, rows: int) -> list[int | None]:
        """Known only where each image has a generator of its own, which drew its noise."""
        generators = self._arguments.get("generator")
        generators = generators if isinstance(generators, list) else [generators]
        drawn = "latents" not in self._given and _is_list_of(generators, torch.Generator)
        if len(generators) != rows or not drawn:
            return [None] * rows
        return [generator.initial_seed() for generator in generators]

    def _is_changed(self, name: str) -> bool:
        value, default = self._given[name], self._signature.parameters[name].default
        if name.endswith("attention_kwargs") and _is_numeric(value):
            return bool(plain(value) != {"scale": 1})
        return value is not default and bool(plain(value) != plain(default))

    def _is_logged_text(self, name: str, value: object) -> bool:
        if isinstance(value, str) and not value:
            # Pipelines take any other empty text for none, unless it stands in a list.
            return name == "negative_prompt" and self._signature.parameters[name].default is None
        return is_text(name, value)

    def _other_inputs(self) -> dict[str, Any]:
        """Whatever else the call was given: images, masks, labels, latents and modes."""
        return {
            name: value
            for name, value in self._given.items()
            if not (is_text(name, value) or _is_embedding(name, value) or _is_setting(name, value))
            and not (isinstance(value, Mapping | list | tuple) and not value)
            # Unknown keywords: stock pipelines take them only to warn of old names.
            and self._signature.parameters[name].kind is not inspect.Parameter.VAR_KEYWORD
            and (not _is_plain(value) or self._is_changed(name))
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


def is_text(name: str, value: object) -> bool:
    return "prompt" in name and (isinstance(value, str) or _is_list_of(value, str))


def embedding_field(argument: str) -> str:
    """Its name in the prompt bytes. An attention mask goes with the embeddings that it is for."""
    return argument if argument.endswith(_EMBEDDING) else f"{argument}/{_EMBEDDING}"


def embedding_argument(field: str) -> str:
    return field.partition("/")[0]


def _with_attached(fields: dict[str, str]) -> dict[str, str]:
    attached = texts_of(fields.get(_EMBEDDING))
    if attached.get("prompt") or fields.get("prompt"):
        negative = texts_of(fields.get(NEGATIVE + _EMBEDDING))
        return attached | {NEGATIVE + name: text for name, text in negative.items()} | fields
    return fields


def _is_embedding(name: str, value: object) -> bool:
    return "prompt" in name and (
        isinstance(value, torch.Tensor) or _is_list_of(value, torch.Tensor)
    )


def _is_setting(name: str, value: object) -> bool:
    return name != "class_labels" and _is_numeric(plain(value) if name in _SCHEDULES else value)


def _is_plain(value: object) -> bool:
    return isinstance(value, str) or _is_list_of(value, str)


def _per_image(value: Any) -> list[Any]:
    is_batch = isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0
    return (list(value) if is_batch else [value]) or [""]


def _fingerprint(value: Any) -> str:
    if isinstance(value, Mapping):
        value = sorted(value.items(), key=lambda item: str(item[0]))
    if isinstance(value, torch.Tensor):
        data: bytes | memoryview = raw_bytes(value)
    elif isinstance(value, list | tuple):
        data = "".join(map(_fingerprint, value)).encode()
    elif hasattr(value, "__array_interface__"):
        data = np.asarray(value).tobytes()
    else:
        data = ascii(value).encode()
    return blake3(data).hexdigest()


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
