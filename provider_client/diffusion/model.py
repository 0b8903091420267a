"""A loaded pipeline that makes the logs which a request asks for."""

import copy
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch

from provider_client.diffusion.loading import load_pipeline
from provider_client.diffusion.recorder import record
from provider_client.spool.store import Entry
from sentinel_core.documents.request import Trial
from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import Run, prompt_texts
from sentinel_diffusion.digest import model_digest
from sentinel_diffusion.schedule import scheduler_class, scheduler_of
from sentinel_diffusion.settings import call_arguments, call_signature

# Two Stable Diffusion 1.x latents: small models get large batches, and large ones still fit.
_BATCH_VALUES = 2 * 4 * 64 * 64
_MAX_BATCH = 64


class Model:
    def __init__(self, pipe: Any) -> None:
        # A shallow copy shares the weights, and spares the caller's scheduler and progress bar.
        self.pipe = copy.copy(pipe)
        self.pipe.scheduler = copy.deepcopy(pipe.scheduler)
        self.pipe.set_progress_bar_config(disable=True)
        self.digest = model_digest(pipe)

    @classmethod
    def load(cls, location: str, **options: Any) -> Self:
        return cls(load_pipeline(location, **options))

    def probe(self, *, scheduler: str | None = None, **arguments: Any) -> Profile:
        """The profile of a call with these arguments, found by making one."""
        if unknown := arguments.keys() - call_signature(self.pipe).parameters.keys():
            raise InputError(f"{type(self.pipe).__name__} takes no {', '.join(sorted(unknown))}")
        if scheduler:
            self.pipe.scheduler = scheduler_class(scheduler).from_config(self.pipe.scheduler.config)
        (entry,) = self._run([Trial("a photo", 0)], arguments, stop_after=2**31)
        entry.label.profile.require_window()
        return entry.label.profile

    def generate(
        self,
        profile: Profile,
        trials: Sequence[Trial | Run],
        calls: int,
        batch_size: int | None = None,
    ) -> Iterator[tuple[int, Entry]]:
        """Each trial's position and the first `calls` steps of its log."""
        sampler = profile.repeatable_sampler
        if sampler is None:
            raise InputError("this profile cannot be run from prompts alone; import its logs")
        self.pipe.scheduler = scheduler_of(sampler)
        size = batch_size or min(_MAX_BATCH, max(1, _BATCH_VALUES // math.prod(profile.shape)))
        wanted = profile.head(calls)
        # Some pipelines treat an empty negative prompt unlike none, so the two do not share a call.
        alike = defaultdict(list)
        for position, trial in enumerate(trials):
            alike[frozenset(prompt_texts(trial.prompt_bytes())) - {"prompt"}].append(position)
        for positions in alike.values():
            for start in range(0, len(positions), size):
                batch = positions[start : start + size]
                entries = self._run([trials[i] for i in batch], sampler.arguments, calls)
                if (made := entries[0].label.profile).id != wanted.id:
                    raise InputError(
                        f"the model's logs do not fit the profile: {wanted.differences(made)}"
                    )
                yield from zip(batch, entries, strict=True)

    def _run(
        self, trials: Sequence[Trial | Run], arguments: dict[str, Any], stop_after: int
    ) -> list[Entry]:
        # Generators on the CPU give a seed the same noise on every device.
        inputs: dict[str, Any] = {
            "generator": [torch.Generator().manual_seed(trial.seed) for trial in trials]
        }
        if "prompt" not in call_signature(self.pipe).parameters:
            inputs["batch_size"] = len(trials)
        else:
            texts = [{"prompt": ""} | prompt_texts(trial.prompt_bytes()) for trial in trials]
            inputs |= {name: [each[name] for each in texts] for name in texts[0]}
        try:
            return record(self.pipe, (), call_arguments(arguments) | inputs, stop_after=stop_after)[
                1
            ]
        except (ValueError, TypeError) as error:
            raise InputError(f"the pipeline rejects these settings: {error}") from error
        except torch.OutOfMemoryError:
            raise InputError("out of device memory; lower --batch-size and run again") from None
