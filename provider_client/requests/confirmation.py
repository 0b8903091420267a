"""Makes the fresh runs that a confirmation or a re-audit needs, and streams them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from enclave.audit.confirmation_plan import ConfirmationPlan
from enclave.audit.scorer import Scorer
from enclave.detectors.base import ConfirmationResult, Floats
from provider_client.ledger import Flagged
from provider_client.model_store import ModelStore
from provider_client.spool.store import Spool, discarded
from sentinel_core.crypto import cipher
from sentinel_core.errors import DamagedFileError
from sentinel_core.logs.log import Log
from sentinel_core.logs.prompt import Run, main_text
from sentinel_core.v1 import log_pb2

if TYPE_CHECKING:
    from provider_client.diffusion.model import Model

_WAVE = 16


@dataclass
class _Case:
    plan: ConfirmationPlan
    features: dict[int, Floats] = field(default_factory=dict)
    ruling: ConfirmationResult | None = None


class ConfirmationRuns:
    """`subjects` has, for each commitment in order, what opens it and its target's index."""

    def __init__(
        self,
        digest: str,
        scorers: Sequence[Scorer],
        subjects: Sequence[tuple[Flagged | None, int]],
        spool: Spool,
        models: ModelStore,
    ) -> None:
        self._digest, self._scorers, self._subjects = digest, scorers, subjects
        self._spool, self._models = spool, models
        self._sent_runs: dict[tuple[int, bytes], dict[int, Path]] = {}

    def prepare(
        self,
        model: "Model",
        batch_size: int | None,
        progress: Callable[[int, int], None],
        enough: Callable[[int, int], bool] = lambda examined, confirmed: False,
    ) -> None:
        """Works through the prompts a few at a time, until there are `enough`."""
        keys = list(dict.fromkeys((target, each.prompt) for each, target in self._subjects if each))
        confirmed = 0
        for start in range(0, len(keys), _WAVE):
            progress(start, len(keys))
            wave = keys[start : start + _WAVE]
            for target in {target for target, _ in wave}:
                prompts = [prompt for each, prompt in wave if each == target]
                confirmed += self._examine(target, prompts, model, batch_size)
            if enough(start + len(wave), confirmed):
                break
        progress(len(keys), len(keys))

    def plaintext(self) -> Iterator[cipher.Bytes]:
        unsent = dict(self._sent_runs)
        for flagged, target in self._subjects:
            if flagged is None or (target, flagged.prompt) not in self._sent_runs:
                yield cipher.framed(log_pb2.Reopened())
                continue
            runs = unsent.pop((target, flagged.prompt), {})
            yield cipher.framed(
                log_pb2.Reopened(
                    prompt=flagged.prompt, seed=flagged.seed, salt=flagged.salt, runs=runs
                )
            )
            for path in runs.values():
                log = self._read(target, path)
                yield cipher.framed(log_pb2.RunHeader(condition=log.condition_bytes()))
                yield from log.tensors()

    def _examine(
        self, target: int, prompts: Sequence[bytes], model: "Model", batch_size: int | None
    ) -> int:
        """Returns how many the enclave will confirm: it runs this same code on the same logs."""
        scorer = self._scorers[target]
        cases = [_Case(ConfirmationPlan(scorer, self._digest, prompt)) for prompt in prompts]
        while True:
            for case in cases:
                case.ruling = case.plan.rule(case.features)
            needed = [(case, run) for case in cases if case.ruling for run in case.ruling.needs]
            if not needed:
                break
            runs = [case.plan.runs[position] for case, position in needed]
            self._generate(target, runs, model, batch_size)
            for (case, position), run in zip(needed, runs, strict=True):
                with np.errstate(all="ignore"):
                    log = self._read(target, self._path(target, run))
                    case.features[position] = scorer.detector.features(log)
        for prompt, case in zip(prompts, cases, strict=True):
            self._sent_runs[target, prompt] = {
                position: self._path(target, case.plan.runs[position]) for position in case.features
            }
        return sum(bool(case.ruling and case.ruling.last_step is not None) for case in cases)

    def _generate(
        self, target: int, runs: Sequence[Run], model: "Model", batch_size: int | None
    ) -> None:
        scorer = self._scorers[target]
        missing = [run for run in dict.fromkeys(runs) if not self._path(target, run).exists()]
        conditions = None
        if missing and (encoder := scorer.target.detector.encoder):
            conditions = self._models.encoder(encoder).embed([main_text(r.prompt) for r in missing])
        made = model.generate(
            scorer.target.profile, missing, scorer.detector.extent.calls, batch_size
        )
        for index, entry in made:
            log = replace(entry.log, condition=None if conditions is None else conditions[index])
            self._spool.write(self._path(target, missing[index]), replace(entry, log=log))

    def _read(self, target: int, path: Path) -> Log:
        try:
            with self._spool.open(path) as entry:
                return entry.log(self._scorers[target].detector.extent)
        except DamagedFileError as error:
            raise discarded(path, error) from None

    def _path(self, target: int, run: Run) -> Path:
        return self._spool.run_path(self._digest, f"{target} {run.seed} ".encode() + run.prompt)
