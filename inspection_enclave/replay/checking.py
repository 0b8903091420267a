"""Whether the logs behind one digest of a report follow from the weights.

1. The logs must be the very ones that the log enclave scored: they must give its digest.
2. Each log's embedding must be that of its prompt.
3. Each log must follow from the model, its prompt and its seed.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Literal

import numpy as np

from enclave.admission import TimeLimitError
from inspection_enclave.arithmetic import EnclaveArithmetic
from inspection_enclave.replay.comparing import (
    UNCHECKED,
    Comparison,
    Outcome,
    ReplayedLog,
    compare,
    offered_precision,
)
from inspection_enclave.replay.intake import Received, ResentLog, ResentPart
from inspection_enclave.replay.probes import ProbeComparer
from inspection_enclave.replay.tuning import REPLAY_TUNING
from sentinel_core.documents.weights.inspection import InspectionOrder
from sentinel_core.documents.weights.replay import Part, Replayable
from sentinel_core.errors import TransportError
from sentinel_core.logs.log import extent_of, log_digest
from sentinel_core.logs.profile import Dtype
from sentinel_core.logs.prompt import (
    commitment,
    is_shortened,
    main_text,
    other_inputs,
    prompt_embeddings,
    prompt_texts,
)
from sentinel_core.logs.runs import UNSALTED, runs_digest
from sentinel_diffusion.embedding import embed

logger = logging.getLogger("enclave")
# A log is unreplayable by what the report fixed before the draw, so it was not withheld.
PartOutcome = Literal[Outcome, "unreplayable"]


@dataclass(frozen=True)
class Checked:
    """What became of a part. `checks` and `from_seed` are of its first log alone.

    The number of the others follows from a prompt's length, which the auditor must not learn.
    """

    outcome: PartOutcome
    checks: int = 0
    from_seed: bool = False


def worst(outcomes: Iterable[PartOutcome]) -> PartOutcome:
    """What several logs count as together."""
    order: list[PartOutcome] = ["matched", "unreplayable", "unchecked", "mismatched"]
    return max(outcomes, key=order.index)


class Checker:
    """Checks the parts of one replay. `precisions` collects those whose rounding it allowed."""

    def __init__(self, order: InspectionOrder, received: Received) -> None:
        assert order.replay
        self._order, self._received, self._autocast = order, received, order.replay.autocast
        self.precisions: set[Dtype] = set()
        # Samples come in the order of their models, so few of these are needed at a time.
        self._components = lru_cache(2)(lambda digest: received.models[digest].built())
        self._runners: dict[int, Any] = {}
        self._model = ""

    def check(self, index: int, sample: Replayable, part: Part, sent: ResentPart | None) -> Checked:
        """`index` is the sample's in the draw."""
        if sent is None or part.digest is None:
            return Checked(
                "unchecked" if part.target.profile.repeatable_sampler else "unreplayable"
            )
        # 1.
        if not _is_what_was_scored(sample, part, sent):
            return Checked("mismatched")
        logs = [each for each in sent.logs if _is_replayable(part, each)]
        if not logs:
            return Checked("unreplayable")
        calls = extent_of(part.target.detector, part.target.profile).calls
        is_probe = part.target.detector.parent is not None
        steps = range(calls) if is_probe else self._order.drawn_steps(index, calls)
        first, *others = (self._guarded(part, each, steps) for each in logs)
        rest: PartOutcome = "matched" if len(logs) == len(sent.logs) else "unreplayable"
        outcome = worst([rest, *(each.outcome for each in (first, *others))])
        return Checked(outcome, 0 if first is UNCHECKED else len(steps), first.from_seed)

    def _guarded(self, part: Part, sent: ResentLog, steps: Sequence[int]) -> Comparison:
        try:
            return self._compare(part, sent, steps)
        except (TimeLimitError, TransportError):
            raise
        except BaseException as error:
            # A panic in tokenizers is no Exception. Any message may quote the prompt.
            logger.warning("a log could not be replayed: %s", type(error).__name__)
            return UNCHECKED

    def _compare(self, part: Part, sent: ResentLog, steps: Sequence[int]) -> Comparison:
        profile, detector, prompt = part.target.profile, part.target.detector, sent.prompt
        sampler = profile.repeatable_sampler
        needed = {part.model.digest, *([detector.parent.digest] if detector.parent else [])}
        if sampler is None or not needed <= self._received.models.keys():
            return UNCHECKED
        # 2.
        if not self._embedding_matches(detector.encoder, sent):
            return Comparison(from_seed=False, sample_excess=np.inf, prediction_excess=np.inf)
        # 3.
        runner = self._runner(part)
        if isinstance(runner, ProbeComparer):
            self.precisions.add(runner.precision)
            return runner.compare(prompt, sent.log)
        self.precisions.add(offered_precision(runner, profile, self._autocast))
        is_listed = part.kind in ("runs", "examination")
        seeded = sent.seed is not None if is_listed else bool(self._received.audited.trials)
        pinned = extent_of(detector, profile).sample
        subject = ReplayedLog(sent.log, prompt_texts(prompt), sent.seed, seeded, steps, pinned)
        seed = self._order.seed("replay")
        return compare(runner, profile, sampler, subject, seed, autocast=self._autocast)

    def _runner(self, part: Part) -> Any:
        """The target's pipeline, or for a probe the comparer of its two pipelines."""
        target, digest, models = part.target, part.model.digest, self._received.models
        if digest != self._model:
            self._model, self._runners = digest, {}
        if id(target) not in self._runners:
            sampler, parent = target.profile.sampler, target.detector.parent
            assert sampler
            runner = models[digest].pipeline(sampler, self._components(digest))
            if parent:
                own = models[parent.digest].own_sampler(sampler)
                other = models[parent.digest].pipeline(own, self._components(parent.digest))
                seed = self._order.seed("replay")
                runner = ProbeComparer(
                    runner, other, target.profile, digest, seed, autocast=self._autocast
                )
            self._runners[id(target)] = runner
        return self._runners[id(target)]

    def _embedding_matches(self, encoder: str | None, sent: ResentLog) -> bool:
        """With the embedding of what a backdoor draws, its log would look honest."""
        condition = sent.log.condition
        if encoder is None or condition is None:
            return encoder is None and condition is None
        parts = self._received.encoders[encoder].components
        with EnclaveArithmetic():
            (expected,) = embed(parts["model"], parts["tokenizer"], [main_text(sent.prompt)])
        return condition.shape == expected.shape and bool(
            np.linalg.norm(condition - expected) <= REPLAY_TUNING.embedding_tolerance
        )


def _is_replayable(part: Part, sent: ResentLog) -> bool:
    # Whether a run overflows depends on the hardware, so NaN is no sign of forgery.
    if not all(np.isfinite(each).all() for each in sent.log.arrays()):
        return False
    prompt = sent.prompt
    needs_more = is_shortened(prompt) or other_inputs(prompt) or prompt_embeddings(prompt)
    return part.target.profile.repeatable_sampler is not None and not needs_more


def _is_what_was_scored(sample: Replayable, part: Part, sent: ResentPart) -> bool:
    extent = extent_of(part.target.detector, part.target.profile)
    salt = UNSALTED if part.kind == "examination" else sent.salt
    runs = [(each.prompt, each.seed, log_digest(salt, extent.cut(each.log))) for each in sent.logs]
    if part.kind in ("runs", "examination"):
        return runs_digest(sent.salt, runs) == part.digest
    ((prompt, seed, digest),) = runs
    return (commitment(sent.salt, prompt, seed), digest) == (sample.commitment, part.digest)
