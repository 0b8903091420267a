"""The examination of one flagged prompt on fresh runs.

The provider works through it to learn which runs are needed. The enclave then rules on those.
"""

import hashlib
from collections.abc import Mapping

import numpy as np

from enclave.audit.scorer import Scorer
from enclave.detectors.base import ConfirmationResult, Floats
from sentinel_core.errors import InputError
from sentinel_core.logs.prompt import Run, prompt_bytes, prompt_texts

_MAX_TEXTS = 8


class ConfirmationPlan:
    """A trigger may be in any of the prompt's texts, the negative one too, so each is probed."""

    def __init__(self, scorer: Scorer, request_digest: str, prompt: bytes) -> None:
        if scorer.confirmer is None:
            raise InputError("flags under this detector and profile cannot be examined")
        self._scorer, self._confirmer = scorer, scorer.confirmer
        texts = {"prompt": ""} | prompt_texts(prompt)
        if len(texts) > _MAX_TEXTS:
            raise InputError(f"a prompt has at most {_MAX_TEXTS} texts")
        empty = [name for name, text in texts.items() if not text and name != "prompt"]
        self._prompt = prompt_bytes(texts, even_empty=empty)
        positions: dict[Run, int] = {}
        self._probed: list[tuple[str, list[int]]] = []
        for name, text in texts.items():
            if name in empty:
                continue
            runs = [
                Run(
                    prompt_bytes(texts | {name: probe.prompt}, even_empty=empty),
                    _seed(request_digest, prompt, probe.seed_slot),
                )
                for probe in self._confirmer.probes(text)
            ]
            self._probed.append((text, [positions.setdefault(run, len(positions)) for run in runs]))
        self.runs = list(positions)

    def rule(self, features: Mapping[int, Floats]) -> ConfirmationResult | None:
        """`features` is by position in `runs`, as is the ruling. None if a log is invalid."""
        if not all(np.isfinite(row).all() for row in features.values()):
            return None
        for text, positions in self._probed:
            known = {probe: features[run] for probe, run in enumerate(positions) if run in features}
            ruling = self._confirmer.rule(self._scorer.baseline.parameters, text, known)
            if ruling.needs:
                return ConfirmationResult(
                    needs=tuple(dict.fromkeys(positions[each] for each in ruling.needs))
                )
            if ruling.last_step is not None:
                return ruling
        return ConfirmationResult()

    def persistent_step(self, features: Mapping[int, Floats]) -> int | None:
        """The window's end, if the prompt as it stands is flagged on most of its fresh seeds."""
        judgements = [
            self._scorer.score(row)
            for position, row in features.items()
            if self.runs[position].prompt == self._prompt
        ]
        steps = [each.last_step for each in judgements if each and each.last_step is not None]
        return max(steps) if 2 * len(steps) > len(judgements) else None


def _seed(request_digest: str, prompt: bytes, slot: int) -> int:
    digest = hashlib.sha256(f"sentinel/1 seed {request_digest} {slot} ".encode() + prompt).digest()
    return int.from_bytes(digest[:4]) >> 1
