"""The fresh runs that examine one flagged prompt, and what follows from them.

The provider works through a plan to learn which runs are needed. The enclave then rules on those.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from enclave.audit.scorer import Scorer
from enclave.detectors.base import ConfirmationResult, Floats, PlannedRun
from sentinel_core.documents.request import Request
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS
from sentinel_core.logs.prompt import Run, derived_seed, prompt_texts

# An auditor can pick the worst prompts of earlier audits, so a small audit gets no lower bar.
# Most of a service's traffic is not the auditor's choice.
_LEAST_AUDITED = {"auditor": 1_000, "traffic": 100}


def audited_prompts(request: Request, samples: int) -> int:
    """The number of prompts that the bar of a confirmation must hold for."""
    # In powers of ten, so that the size of an audit cannot serve to move the bar finely.
    return int(10 ** math.ceil(math.log10(max(samples, _LEAST_AUDITED[request.source]))))


class ConfirmationPlan:
    """The distinct `runs` that may be needed for one of an audit's `audited` prompts."""

    def __init__(
        self, scorer: Scorer, request_digest: str, prompt: bytes, audited: int = 1_000
    ) -> None:
        if scorer.confirmer is None:
            raise InputError("flags under this detector and profile cannot be examined")
        if len(prompt_texts(prompt)) > LIMITS.prompt_texts:
            raise InputError(f"a prompt has at most {LIMITS.prompt_texts} texts")
        prompt = scorer.rerun_prompt(prompt)
        self._scorer, self._confirmer, self._prompt = scorer, scorer.confirmer, prompt
        self._audited = audited
        planned = seeded(self._confirmer.runs(prompt), request_digest, prompt)
        positions: dict[Run, int] = {}
        self._positions = [positions.setdefault(run, len(positions)) for run in planned]
        self.runs = list(positions)

    def rule(self, features: Mapping[int, Floats]) -> ConfirmationResult | None:
        """`features` is by position in `runs`, as are the needs. None if a log is invalid."""
        if not all(np.isfinite(row).all() for row in features.values()):
            return None
        known = {at: features[run] for at, run in enumerate(self._positions) if run in features}
        parameters = self._scorer.baseline.parameters
        with np.errstate(all="ignore"):
            result = self._confirmer.rule(parameters, self._prompt, known, self._audited)
        if result.needs:
            needs = dict.fromkeys(self._positions[each] for each in result.needs)
            return ConfirmationResult(tuple(needs))
        return result

    def persistent_step(self, features: Mapping[int, Floats]) -> int | None:
        """The window's end, if the prompt as it stands is flagged on most of its fresh seeds."""
        scores = [
            self._scorer.score(row)
            for position, row in features.items()
            if self.runs[position].prompt == self._prompt
        ]
        steps = [each.last_step for each in scores if each and each.last_step is not None]
        return max(steps) if 2 * len(steps) > len(scores) else None


def seeded(planned: Sequence[PlannedRun], request_digest: str, prompt: bytes) -> list[Run]:
    """The planned runs of a prompt, with seeds that neither party chooses."""
    return [
        Run(each.prompt, derived_seed(request_digest, prompt, each.seed_slot)) for each in planned
    ]
