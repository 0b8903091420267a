"""A loaded pipeline that makes the logs which a request asks for."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import torch

from provider_client.diffusion.loading import load_pipeline
from provider_client.diffusion.recording.call import embedding_argument
from provider_client.diffusion.recording.recorder import record
from provider_client.diffusion.text_to_image import blank_inputs, needs_picture, text_to_image
from provider_client.spool.source import Embeddings
from provider_client.spool.store import Entry
from sentinel_core.documents.request import Trial
from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import Run, prompt_embeddings, prompt_texts, rerun_prompt
from sentinel_diffusion.digest import model_digest
from sentinel_diffusion.extras import denoisers, without_extras
from sentinel_diffusion.schedule import scheduler_class, scheduler_of
from sentinel_diffusion.seeded_noise import require_known_noise
from sentinel_diffusion.settings import call_arguments, call_signature

# Two Stable Diffusion 1.x latents: small models get large batches, and large ones still fit.
_BATCH_VALUES = 2 * 4 * 64 * 64
_MAX_BATCH = 64
_SIDES = ("height", "width")


class Model:
    """Runs text to image, whatever the pipeline's class and extras, and leaves it as it was."""

    def __init__(self, pipe: Any) -> None:
        self.pipe = text_to_image(pipe)
        self.digest = model_digest(pipe)

    @classmethod
    def load(cls, location: str, **options: Any) -> Self:
        return cls(load_pipeline(location, **options))

    def probe(self, *, scheduler: str | None = None, **arguments: Any) -> Profile:
        """The profile of a call with these arguments. That of a one-step model has no window."""
        known = {*call_signature(self.pipe).parameters}
        if needs_picture(self.pipe):
            known |= {*_SIDES}
            arguments = {"strength": 1} | arguments if "strength" in known else arguments
        if unknown := arguments.keys() - known:
            raise InputError(f"{type(self.pipe).__name__} takes no {', '.join(sorted(unknown))}")
        if scheduler:
            self.pipe.scheduler = scheduler_class(scheduler).from_config(self.pipe.scheduler.config)
        (entry,) = self._run([Trial("a photo", 0)], arguments, stop_after=2**31)
        return entry.label.profile

    def generate(
        self,
        profile: Profile,
        runs: Sequence[Trial | Run],
        calls: int,
        batch_size: int | None = None,
        embeddings: Embeddings | None = None,
    ) -> Iterator[tuple[int, Entry]]:
        """Each run's position and the first `calls` steps of its log.

        `embeddings` finds those that a prompt without text names by their fingerprints.
        """
        sampler = profile.repeatable_sampler
        if sampler is None:
            raise InputError("this profile cannot be run from prompts alone; import its logs")
        require_known_noise(profile.dtype)
        self.pipe.scheduler = scheduler_of(sampler)
        arguments = sampler.arguments
        if needs_picture(self.pipe) and "height" not in arguments:
            pixels = (side * self.pipe.vae_scale_factor for side in profile.shape[-2:])
            arguments = arguments | dict(zip(_SIDES, pixels, strict=True))
        size = batch_size or min(_MAX_BATCH, max(1, _BATCH_VALUES // math.prod(profile.shape)))
        wanted = profile.head(calls)
        # Some pipelines treat an empty negative prompt unlike none, so the two do not share a call.
        # Nor do embeddings of different lengths.
        alike = defaultdict(list)
        for position, run in enumerate(runs):
            inputs = _inputs(run, embeddings).items()
            alike[frozenset((k, getattr(v, "shape", None)) for k, v in inputs)].append(position)
        for positions in alike.values():
            for start in range(0, len(positions), size):
                batch = positions[start : start + size]
                entries = self._run([runs[i] for i in batch], arguments, calls, embeddings)
                if (made := entries[0].label.profile).id != wanted.id:
                    raise InputError(
                        f"the model's logs do not fit the profile: {wanted.differences(made)}"
                    )
                yield from zip(batch, entries, strict=True)

    def _run(
        self,
        runs: Sequence[Trial | Run],
        arguments: Mapping[str, Any],
        stop_after: int,
        embeddings: Embeddings | None = None,
    ) -> list[Entry]:
        parameters = call_signature(self.pipe).parameters
        height, width = (arguments.get(side) for side in _SIDES)
        blanks = blank_inputs(self.pipe, len(runs), (height, width) if height and width else None)
        inputs = {k: v for k, v in arguments.items() if k in parameters or k not in _SIDES}
        inputs = call_arguments(inputs) | blanks
        # Generators on the CPU give a seed the same noise on every device.
        inputs["generator"] = [torch.Generator().manual_seed(run.seed) for run in runs]
        if "prompt" in parameters:
            rows = [_inputs(run, embeddings) for run in runs]
            # A request may have a text, such as `prompt_2`, that this class has no use for.
            names = rows[0].keys() & parameters
            inputs |= {name: self._column([each[name] for each in rows]) for name in names}
        else:
            inputs["batch_size"] = len(runs)
        try:
            with without_extras(self.pipe), ExitStack() as clean_up:
                self._clean_up_with(clean_up)
                entries = record(self.pipe, (), inputs, stop_after=stop_after, blanks=blanks)[1]
        except (ValueError, TypeError) as error:
            raise InputError(f"the pipeline rejects these settings: {error}") from error
        except torch.OutOfMemoryError:
            raise InputError("out of device memory; lower --batch-size and run again") from None
        if "prompt" not in parameters:
            return entries
        return [
            Entry(replace(entry.label, prompt=run.prompt_bytes()), entry.log)
            for run, entry in zip(runs, entries, strict=True)
        ]

    def _clean_up_with(self, stack: ExitStack) -> None:
        """What the end of a call does, which a run that stops early never reaches."""
        stack.callback(self.pipe.maybe_free_model_hooks)
        if hasattr(self.pipe, "pag_attn_processors"):
            for denoiser in denoisers(self.pipe):
                stack.callback(denoiser.set_attn_processor, denoiser.attn_processors)

    def _column(self, values: list[Any]) -> Any:
        if isinstance(values[0], str):
            return values
        dtype = denoisers(self.pipe)[0].dtype if values[0].is_floating_point() else None
        return torch.stack(values).to(self.pipe._execution_device, dtype)


def _inputs(run: Trial | Run, embeddings: Embeddings | None) -> dict[str, Any]:
    """Its texts and embeddings, by the pipeline's argument."""
    prompt = run.prompt_bytes()
    texts, named = prompt_texts(prompt), prompt_embeddings(rerun_prompt(prompt))
    if not named:
        return {"prompt": ""} | texts
    if embeddings is None:
        raise InputError("a request was made from prompt embeddings, which are not at hand")
    tensors = {embedding_argument(field): embeddings(name) for field, name in named.items()}
    # A pipeline takes a text or its embedding, and refuses both.
    texts = {"prompt": ""} | texts
    return {k: v for k, v in texts.items() if f"{k.rstrip('_23')}_embeds" not in tensors} | tensors
