"""Makes the fresh runs that a confirmation or a re-audit needs, and streams them."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from enclave.audit.confirmation_plan import ConfirmationPlan
from enclave.audit.scorer import Scorer, scorer_for
from enclave.detectors.base import ConfirmationResult, Floats
from provider_client.ledger import Flagged
from provider_client.requests.kept import keep_examinations
from provider_client.requests.planning.assignment import run_path
from provider_client.requests.runs.fresh import FreshRuns
from provider_client.spool.store import Spool, discarded
from sentinel_core.crypto import cipher
from sentinel_core.documents.model import ModelParts
from sentinel_core.errors import DamagedFileError
from sentinel_core.logs.log import Log
from sentinel_core.logs.prompt import Run
from sentinel_core.v1 import log_pb2

_WAVE = 16


@dataclass(repr=False)
class _Case:
    """One prompt on one model. `paths` has the runs that were made, by position in the plan."""

    scorer: Scorer
    plan: ConfirmationPlan
    features: dict[int, Floats] = field(default_factory=dict)
    paths: dict[int, Path] = field(default_factory=dict)
    result: ConfirmationResult | None = None
    simpler: "list[_Case]" = field(default_factory=list)

    @property
    def is_confirmed(self) -> bool:
        return self.result is not None and self.result.last_step is not None


class ConfirmationRuns:
    """The runs that examine flags. The enclave rules on them with the same code.

    `subjects` has, for each commitment in order, what opens it and the position of its target.
    `audited` is the number of prompts that the bar must hold for.
    """

    def __init__(
        self,
        digest: str,
        scorers: Sequence[Scorer],
        subjects: Sequence[tuple[Flagged | None, int]],
        audited: int,
        spool: Spool,
        source: FreshRuns,
    ) -> None:
        self._digest, self._scorers, self._subjects = digest, scorers, subjects
        self._audited, self._spool, self._source = audited, spool, source
        self._cases: dict[tuple[int, bytes], _Case] = {}

    def prepare(
        self,
        progress: Callable[[int, int], None],
        enough: Callable[[int, int, int], bool] = lambda target, examined, confirmed: False,
    ) -> None:
        """Works through each target's prompts a few at a time, until there are `enough`."""
        keys = dict.fromkeys(self._key(each, target) for each, target in self._subjects if each)
        sizes, done = Counter(target for target, _ in keys), 0
        for target in sorted(sizes):
            prompts = [p for each, p in keys if each == target and self._spool.can_rerun(p)]
            confirmed: list[tuple[bytes, _Case]] = []
            for start in range(0, len(prompts), _WAVE):
                progress(done + start, len(keys))
                wave = prompts[start : start + _WAVE]
                scorer = self._scorers[target]
                for prompt, case in zip(
                    wave, self._examine(scorer, scorer.model, wave), strict=True
                ):
                    self._cases[target, prompt] = case
                    if case.is_confirmed:
                        confirmed.append((prompt, case))
                if enough(target, start + len(wave), len(confirmed)):
                    break
            self._find_faults(self._scorers[target], confirmed)
            done += sizes[target]
        progress(len(keys), len(keys))
        keep_examinations(self._spool, self._digest, self._examined())

    @property
    def has_confirmed(self) -> bool:
        return any(case.is_confirmed for case in self._cases.values())

    def plaintext(self) -> Iterator[cipher.Bytes]:
        unsent = dict(self._cases)
        for flagged, target in self._subjects:
            if flagged is None or self._key(flagged, target) not in self._cases:
                yield cipher.framed(log_pb2.Reopened())
                continue
            header = log_pb2.Reopened(prompt=flagged.prompt, seed=flagged.seed, salt=flagged.salt)
            case = unsent.pop(self._key(flagged, target), None)
            if case:
                header.runs.extend(case.paths)
                header.simpler.extend(log_pb2.SimplerRuns(runs=each.paths) for each in case.simpler)
            yield cipher.framed(header)
            for each in (case, *case.simpler) if case else ():
                for path in each.paths.values():
                    log = self._read(each.scorer, path)
                    yield cipher.framed(log_pb2.RunHeader(condition=log.condition_bytes()))
                    yield from log.tensors()

    def _examined(self) -> Iterator[tuple[str, bytes, list[tuple[Run, Path]]]]:
        for flagged, target in self._subjects:
            if flagged and (case := self._cases.get(self._key(flagged, target))):
                runs = [(case.plan.runs[at], path) for at, path in case.paths.items()]
                yield flagged.commitment, flagged.salt, runs

    def _key(self, flagged: Flagged, target: int) -> tuple[int, bytes]:
        return target, self._scorers[target].rerun_prompt(flagged.prompt)

    def _find_faults(self, scorer: Scorer, confirmed: Sequence[tuple[bytes, _Case]]) -> None:
        """Tries the base alone, and then each adapter alone, until one shows the same."""
        parent = scorer.target.detector.parent
        for model in scorer.model.simpler():
            other = scorer_for(model, scorer, self._scorers)
            open_cases = [
                (p, c) for p, c in confirmed if not any(s.is_confirmed for s in c.simpler)
            ]
            prompts = [prompt for prompt, _ in open_cases]
            if parent and parent.digest == model.digest:
                # The parent does not differ from itself, so no run is needed to clear it.
                found = [_Case(other, case.plan) for _, case in open_cases]
            else:
                found = self._examine(other, model, prompts)
            for (_, case), simpler in zip(open_cases, found, strict=True):
                case.simpler.append(simpler)

    def _examine(self, scorer: Scorer, model: ModelParts, prompts: Sequence[bytes]) -> list[_Case]:
        cases = [
            _Case(scorer, ConfirmationPlan(scorer, self._digest, prompt, self._audited))
            for prompt in prompts
        ]
        while True:
            for case in cases:
                case.result = case.plan.rule(case.features)
            needed = [(case, at) for case in cases if case.result for at in case.result.needs]
            if not needed:
                return cases
            for case, at in needed:
                run = case.plan.runs[at]
                case.paths[at] = run_path(self._spool, self._digest, scorer.target, model, run)
            runs = {case.paths[at]: case.plan.runs[at] for case, at in needed}
            self._source.make(scorer.target, runs, model=model)
            for case, at in needed:
                with np.errstate(all="ignore"):
                    case.features[at] = scorer.detector.features(self._read(scorer, case.paths[at]))

    def _read(self, scorer: Scorer, path: Path) -> Log:
        try:
            with self._spool.open(path) as entry:
                return entry.log(scorer.detector.extent)
        except DamagedFileError as error:
            raise discarded(path, error) from None
