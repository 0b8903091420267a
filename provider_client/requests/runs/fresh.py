"""Makes the logs of runs under a target, and keeps them in the spool so that a retry resumes."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from provider_client.requests.context import Context
from provider_client.requests.protocol import check_enclave
from provider_client.spool.file import Entry, Label
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.request import Target
from sentinel_core.errors import InputError
from sentinel_core.logs.log import Array, extent_of
from sentinel_core.logs.prompt import Run, main_text, prompt_embeddings

if TYPE_CHECKING:
    from provider_client.diffusion.encoder import PromptEncoder
    from provider_client.diffusion.model import Model

logger = logging.getLogger("provider_client")
# Runs whose prompts are embedded together.
_WAVE = 256
# If this many runs in a row fail one by one, the fault is not in their prompts.
_FAILURES_IN_A_ROW = 5


class FreshRuns(ExitStack):
    """The source of one request's fresh runs. It keeps the model that it last used open."""

    def __init__(self, context: Context, *, checks_enclave: bool = True) -> None:
        super().__init__()
        self._context = context
        self._open: tuple[str, Model] | None = None
        self._probe: tuple[object, Any] | None = None
        self._must_check_enclave = checks_enclave

    def can_run(self, target: Target) -> bool:
        """Whether this target's samples can be made here from their prompts."""
        models, parent = self._context.models, target.detector.parent
        digest = self._context.request.model_of(target).digest
        return (
            target.profile.follows_from_prompt
            and models.can_open(digest, self._context.model)
            and (parent is None or models.can_open(parent.digest, self._parent_given))
        )

    def model(self, digest: str) -> "Model":
        if self._open is None or self._open[0] != digest:
            context = self._context
            if self._must_check_enclave:
                # Found out now, and not after hours of generation.
                check_enclave(context.transport, context.policy)
                self._must_check_enclave = False
            self.close()
            self._open = self._probe = None
            opened = context.models.open(digest, context.model, context.device)
            self._open = (digest, self.enter_context(opened))
        return self._open[1]

    def parent(self, digest: str) -> "Model":
        """Stays open for as long as the model does."""
        context = self._context
        return self.enter_context(context.models.open(digest, self._parent_given, context.device))

    def make(
        self,
        target: Target,
        runs: Mapping[Path, Run],
        *,
        model: ModelParts | None = None,
        tick: Callable[[int], None] = lambda done: None,
    ) -> None:
        """Writes those of the logs that the spool lacks. `model` replaces the target's own."""
        paths = [path for path in runs if not path.exists()]
        made = self.entries(target, [runs[path] for path in paths], model)
        for done, (index, entry) in enumerate(made, start=len(runs) - len(paths) + 1):
            self._context.spool.write(paths[index], entry)
            tick(done)

    def make_where_possible(
        self, target: Target, runs: Mapping[Path, Run], tick: Callable[[int], None]
    ) -> None:
        """Like `make`, but a user's prompt that the pipeline rejects costs only its own log."""
        runs, failures = dict(runs), 0
        while True:
            try:
                return self.make(target, runs, tick=tick)
            except InputError:
                suspects = list(islice((path for path in runs if not path.exists()), _WAVE))
            for path in suspects:
                try:
                    self.make(target, {path: runs[path]})
                    failures = 0
                except InputError as error:
                    if (failures := failures + 1) >= _FAILURES_IN_A_ROW:
                        raise
                    logger.warning("a request cannot be run again: %s", error)
                    del runs[path]

    def entries(
        self, target: Target, runs: Sequence[Run], model: ModelParts | None = None
    ) -> Iterator[tuple[int, Entry]]:
        """Each run's position and its log, with the embedding of its prompt if that is needed."""
        encoder = target.detector.encoder
        for start in range(0, len(runs), _WAVE):
            wave = runs[start : start + _WAVE]
            conditions = None
            if encoder:
                prompts = [each.prompt for each in wave]
                conditions = conditions_of(self._context.models.encoder(encoder), prompts)
            for index, entry in self._generate(target, wave, model):
                if conditions is not None:
                    log = dataclasses.replace(entry.log, condition=conditions[index])
                    entry = Entry(entry.label, log)
                yield start + index, entry

    @property
    def _parent_given(self) -> Any:
        # The parent of a LoRA is the model's own base.
        return self._context.model if self._context.parent is None else self._context.parent

    def _generate(
        self, target: Target, runs: Sequence[Run], parts: ModelParts | None
    ) -> Iterator[tuple[int, Entry]]:
        from provider_client.diffusion.embeddings import embedding_loader

        context, profile = self._context, target.profile
        calibrated = context.request.model_of(target).digest
        model = self.model(parts.digest if parts else calibrated)
        embeddings = embedding_loader(context.spool)
        if target.detector.parent is None:
            calls = extent_of(target.detector, profile).calls
            yield from model.generate(profile, runs, calls, context.batch_size, embeddings)
            return
        if self._probe is None or self._probe[0] != target:
            from sentinel_diffusion.parent.probe import ParentProbe

            parent = self.parent(target.detector.parent.digest)
            self._probe = (target, ParentProbe(model.pipe, parent.pipe, profile, calibrated))
        for index, log in self._probe[1].logs(runs, context.batch_size, embeddings):
            yield (
                index,
                Entry(Label(model.digest, profile, runs[index].prompt, runs[index].seed), log),
            )


def conditions_of(encoder: "PromptEncoder", prompts: Sequence[bytes]) -> Array:
    """Each prompt's embedding for the detector: zeros where its text is unknown."""
    rows = encoder.embed([main_text(each) for each in prompts])
    unknown = [bool(prompt_embeddings(each)) and not main_text(each) for each in prompts]
    return np.where(np.array(unknown)[:, None], np.zeros_like(rows), rows)
