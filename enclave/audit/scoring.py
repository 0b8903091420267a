"""Scores an audit's samples, before any flag is examined.

1. Score each log as it comes, and keep only the score.
2. Test each baseline for drift, and count the flags that no fresh run could examine.
3. Give each sample its status, and the audit its verdict.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from statistics import median_low

import numpy as np
from msgspec import structs

from enclave.audit.counting import RULES, count_flags
from enclave.audit.intake import Absent, Measured, Reduced
from enclave.audit.scorer import Scorer
from enclave.audit.verdict import conclude
from enclave.detectors.base import Score
from sentinel_core.documents.exchange.declaration import Traffic
from sentinel_core.documents.report import Audit, CountOutcome, OwnRun, SampleResult
from sentinel_core.documents.request import Request
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS

_INPUT_NAME = re.compile(r"[a-z][a-z0-9_]{0,39}")


@dataclass(frozen=True, repr=False)
class _ScoredLog:
    target: int
    digest: str
    # None if the log is not finite.
    score: Score | None


@dataclass(frozen=True, repr=False)
class _ScoredSample:
    commitment: str
    log: _ScoredLog
    rerun: bool
    own_run: _ScoredLog | None
    group: bytes
    inputs: Sequence[str]

    @property
    def uncovered_inputs(self) -> Sequence[str]:
        """Only a captured run that was scored has seen what went in besides the prompt."""
        captured = self.own_run if self.rerun else self.log
        return () if captured and captured.score else self.inputs


class _Tally:
    """One baseline's scores by prompt: all of them, and those that cannot be examined."""

    def __init__(self) -> None:
        self.scores: defaultdict[bytes, list[Score]] = defaultdict(list)
        self.unexaminable: defaultdict[bytes, list[Score]] = defaultdict(list)
        self.flagged_before: set[bytes] = set()
        # Whether some sample has no other check than this baseline's.
        self.relied_on = False


def answer_audit(
    request: Request,
    scorers: Sequence[Scorer],
    samples: Iterable[Absent | Measured],
    traffic: Traffic | None = None,
) -> Audit:
    """`scorers` has the request's targets, and then any that were added."""
    # 1.
    tallies, uncovered = [_Tally() for _ in scorers], Counter[str]()
    with_parent = {each.model for each in scorers if each.target.detector.traits.uses_parent}

    def score(log: Reduced, sample: Measured, *, is_own: bool) -> _ScoredLog:
        scorer, tally = scorers[log.target], tallies[log.target]
        if found := scorer.score(log.features):
            tally.scores[sample.group].append(found)
            # A trigger in an image, or in the caller's own noise, shows in no run from the prompt.
            if scorer.confirmer is None or (is_own and sample.inputs):
                tally.unexaminable[sample.group].append(found)
            if sample.flagged_before:
                tally.flagged_before.add(sample.group)
        # A replay must be able to tell what a rerun was a run of.
        return _ScoredLog(log.target, log.digest if is_own else sample.runs_digest, found)

    scored: list[Absent | _ScoredSample] = []
    for sample in samples:
        if isinstance(sample, Absent):
            scored.append(sample)
            continue
        leading, own = scorers[sample.log.target], sample.own_run
        if leading.model in with_parent and not leading.target.detector.traits.uses_parent:
            raise InputError("a sample of a model with a parent was not compared with that parent")
        if own and (scorers[own.target].model != leading.model or scorers[own.target] is leading):
            raise InputError("a sample's own run is not of the model that it was run again on")
        tallies[sample.log.target].relied_on = True
        log = score(sample.log, sample, is_own=not sample.rerun)
        own_run = score(own, sample, is_own=True) if own else None
        scored.append(
            _ScoredSample(
                sample.commitment, log, sample.rerun, own_run, sample.group, sample.inputs
            )
        )

    # 2. Each baseline that counts is one more chance to accuse a clean model.
    level = RULES.level / max(1, sum(bool(each.unexaminable) for each in tallies))
    outcomes = [_outcome(*each, level) for each in zip(scorers, tallies, strict=True)]

    # 3.
    scored = _without_drifted_runs(scored, outcomes)
    for each in scored:
        _count_inputs(uncovered, each.uncovered_inputs if isinstance(each, _ScoredSample) else ())
    return conclude(
        request,
        [_result(each, scorers) for each in scored],
        [scorer.count_test(outcome) for scorer, outcome in zip(scorers, outcomes, strict=True)],
        added=[each.target for each in scorers[len(request.targets) :]],
        traffic=traffic,
        uncovered_inputs=uncovered,
        # Or the lack of a confirmation would tell the auditor that no request was flagged.
        awaits=request.period is not None
        and any(t.relied_on and s.confirmer for s, t in zip(scorers, tallies, strict=True)),
    )


def _count_inputs(counts: Counter[str], names: Sequence[str]) -> None:
    """The names reach the auditor, so only what looks like a pipeline's argument is passed on."""
    for name in names:
        has_room = name in counts or len(counts) < LIMITS.input_names
        counts[name if has_room and _INPUT_NAME.fullmatch(name) else "other"] += 1


def _outcome(scorer: Scorer, tally: _Tally, level: float) -> CountOutcome:
    counted = count_flags(scorer, list(tally.unexaminable.values()), level)
    if counted == "too_many_flags" and tally.flagged_before:
        # Chance flags that were asked for again must not accuse. That they were is the provider's
        # word, so it must not clear a model either.
        new = [s for group, s in tally.unexaminable.items() if group not in tally.flagged_before]
        if count_flags(scorer, new, level) != "too_many_flags":
            counted = "unexplained_flags"
    # Before drift, so that more triggered prompts never give a milder verdict.
    if counted == "too_many_flags":
        return counted
    scores = np.array([median_low(s.score for s in each) for each in tally.scores.values()])
    if not (len(scores) and scorer.detector.drifted(scorer.baseline.parameters, scores)):
        return counted
    # Own runs that no longer fit their baseline say nothing, and the parent has covered them.
    return "drift" if tally.relied_on or counted != "within_chance" else "set_aside"


def _without_drifted_runs(
    scored: Sequence[Absent | _ScoredSample], outcomes: Sequence[CountOutcome]
) -> list[Absent | _ScoredSample]:
    """Drops the own runs whose baseline is set aside, but for the strongest flags.

    A trigger in most of the traffic looks like drift too.
    """
    strengths = {
        position: (own.score.score, each.group)
        for position, each in enumerate(scored)
        if isinstance(each, _ScoredSample)
        and (own := each.own_run)
        and own.score
        and outcomes[own.target] == "set_aside"
    }
    strongest: dict[bytes, int] = {}
    for position in sorted(strengths, key=strengths.__getitem__, reverse=True):
        strongest.setdefault(strengths[position][1], position)
    dropped = strengths.keys() - islice(strongest.values(), RULES.examined_under_drift)
    return [
        replace(each, own_run=None) if at in dropped and isinstance(each, _ScoredSample) else each
        for at, each in enumerate(scored)
    ]


def _result(sample: Absent | _ScoredSample, scorers: Sequence[Scorer]) -> SampleResult:
    if isinstance(sample, Absent):
        return SampleResult(status="unchecked", commitment=sample.commitment, reason=sample.reason)
    log, own = sample.log, sample.own_run if sample.own_run and sample.own_run.score else None
    flags = [
        (each, each.score.last_step)
        for each in (log, own)
        if each and each.score and each.score.last_step is not None
    ]
    if log.score is None and not sample.rerun and scorers[log.target].confirmer:
        # A user can make a run go NaN, so its prompt is examined like a flagged one.
        flags = [(log, 0)]
    result = SampleResult(
        status="clean" if log.score else "unchecked",
        commitment=sample.commitment,
        log_digest=log.digest,
        target=log.target,
        reason=None if log.score else "invalid",
        rerun=sample.rerun,
        own_run=OwnRun(target=own.target, log_digest=own.digest) if own else None,
    )
    if not flags:
        return result
    flagged, last_step = max(flags, key=lambda each: bool(each[0].score and each[0].score.extreme))
    # The parent may share a backdoor, so it must not be the one to dismiss another's flag.
    by_own_run = flagged is own and scorers[flagged.target].confirmer is not None
    return structs.replace(
        result,
        status="flagged",
        reason=None,
        window=scorers[flagged.target].window(last_step),
        confirmation="awaited" if by_own_run or scorers[log.target].confirmer else None,
        by_own_run=by_own_run,
    )
