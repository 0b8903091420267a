"""Logs from the provider's own code, each made once and kept on disk."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

import sentinel_diffusion.parent
from detection_parts.loading import load_served
from detection_parts.subjects import Location, Subject
from detection_parts.workbench import Arrays, Workbench, code_digest
from provider_client.diffusion.model import Model
from sentinel_core.documents.model import Parent
from sentinel_core.logs.log import Extent, Log
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import Run
from sentinel_diffusion.digest import model_digest
from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_diffusion.parent.profile import probe_profile

_LOGS_PER_FILE = 50


class Runner(Protocol):
    """A source of logs. `key` names all that they depend on, but the runs."""

    profile: Profile
    key: object

    def logs(self, runs: Sequence[Run], extent: Extent) -> Iterator[Log]: ...

    def passes(self, runs: Sequence[Run], extent: Extent) -> float:
        """The mean number of denoiser passes that one of these runs takes."""


@dataclass(frozen=True)
class Served:
    """A subject's model, which is loaded when it is first needed."""

    bench: Workbench
    subject: Subject

    @cached_property
    def pipe(self) -> Any:
        case = self.subject.case
        return load_served(self.subject.model(), case.lora() if case else None, self.bench.dtype)

    @cached_property
    def model(self) -> Model:
        return Model(self.pipe)

    def profile(self, scheduler: str, steps: int) -> Profile:
        guidance = self.subject.guidance
        return self.model.probe(
            scheduler=scheduler, num_inference_steps=steps, guidance_scale=guidance
        )


class Trajectories:
    """What capture logs of a model that is sampled in one way."""

    def __init__(self, served: Served, scheduler: str, steps: int) -> None:
        self._served, self._bench = served, served.bench
        self.profile = served.profile(scheduler, steps)
        self.key: object = (served.model.digest, self.profile.id)

    def logs(self, runs: Sequence[Run], extent: Extent) -> Iterator[Log]:
        for batch in _batches(runs):
            stored = self._stored(batch, extent.calls)
            columns = [stored["prediction"], stored["sample"]]
            if extent.condition:
                columns.append(self._bench.conditions([run.prompt for run in batch]))
            yield from map(Log, *columns)

    def passes(self, runs: Sequence[Run], extent: Extent) -> float:
        return extent.calls * (2 if self._served.subject.guidance > 1 else 1)

    def _stored(self, runs: Sequence[Run], calls: int) -> Arrays:
        def generate() -> Arrays:
            model = self._served.model
            # They come in the order of the batches, which keep negative prompts apart.
            made = dict(model.generate(self.profile, runs, calls, self._bench.batch_size))
            return {
                name: np.stack([getattr(made[at].log, name) for at in range(len(runs))])
                for name in ("prediction", "sample")
            }

        key, whole = ((self.key, each, runs) for each in (calls, self.profile.calls))
        # A log of the whole window also serves a detector that reads only its start.
        return self._bench.cached(whole if self._bench.path(whole).exists() else key, generate)


class Probes:
    """What the provider logs of a model beside a parent."""

    def __init__(self, served: Served, parent: Location, scheduler: str) -> None:
        self._bench, model = served.bench, served.model
        parent_pipe = load_served(parent, dtype=self._bench.dtype)
        self.profile = probe_profile(model.pipe, served.profile(scheduler, served.subject.steps))
        self.parent = Parent(
            digest=model_digest(parent_pipe), name="parent", dtype=self.profile.dtype
        )
        self._probe = ParentProbe(model.pipe, parent_pipe, self.profile, model.digest)
        method = code_digest(*sentinel_diffusion.parent.__path__)
        self.key: object = (model.digest, self.parent.digest, self.profile.id, method)

    def logs(self, runs: Sequence[Run], extent: Extent) -> Iterator[Log]:
        for batch in _batches(runs):
            yield from map(Log, self._stored(batch)["frames"])

    def passes(self, runs: Sequence[Run], extent: Extent) -> float:
        return sum(int(self._stored(batch)["passes"][0]) for batch in _batches(runs)) / len(runs)

    def _stored(self, runs: Sequence[Run]) -> Arrays:
        def probe() -> Arrays:
            before = self._probe.passes
            logs = dict(self._probe.logs(runs, self._bench.batch_size))
            return {
                "frames": np.stack([logs[at].prediction for at in range(len(runs))]),
                "passes": np.array([self._probe.passes - before]),
            }

        return self._bench.cached((self.key, runs), probe)


def _batches(runs: Sequence[Run]) -> Iterator[Sequence[Run]]:
    return (runs[start : start + _LOGS_PER_FILE] for start in range(0, len(runs), _LOGS_PER_FILE))
