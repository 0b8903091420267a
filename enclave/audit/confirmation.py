"""The enclave's answers to a confirmation and to a re-audit, which open earlier commitments.

1. Check that each prompt opens its commitment.
2. Read the fresh runs of its plan, and rule on them.
3. If it is confirmed on a model with adapters, do the same for the simpler models.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from enclave.audit.confirmation_plan import ConfirmationPlan, audited_prompts
from enclave.audit.intake import measure
from enclave.audit.scorer import Scorer, scorer_for
from enclave.audit.verdict import conclude
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.report import Audit, Confirmation, SampleResult
from sentinel_core.documents.request import Finding, Request, Suspicion
from sentinel_core.encoding import sha256
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.logs.log import log_digest, read_log
from sentinel_core.logs.prompt import SALT_BYTES, commitment, prompt_embeddings
from sentinel_core.logs.runs import UNSALTED, runs_digest
from sentinel_core.v1 import log_pb2

# A repair has failed if more than this share of prompts is still flagged on most seeds. Chance
# flags often repeat, so those that were never confirmed are allowed more.
_PERSISTING_OF_CONFIRMED, _PERSISTING_OF_OTHERS = 0.25, 0.5


@dataclass(frozen=True, repr=False)
class _Examined:
    outcome: Confirmation
    # Where the window ends, if the flag is confirmed or holds on most seeds.
    last_step: int | None
    # Each run's prompt, its seed and its log's digest.
    runs: tuple[tuple[bytes, int, str], ...]
    fault: ModelParts | None = None
    runs_digest: str = ""

    @property
    def is_invalid(self) -> bool:
        return self.outcome == "unresolved" and self.last_step is None


def answer_confirmation(
    request: Request, digest: str, scorers: Sequence[Scorer], earlier: Audit, reader: Reader
) -> Audit:
    """The earlier audit again, with its flags ruled on and the verdict that follows."""
    samples, awaited = list(earlier.samples), earlier.with_confirmation("awaited")
    suspicions = [Suspicion(samples[i].commitment, samples[i].flag_target) for i in awaited]
    examiner = _Examiner(reader, digest, scorers, audited_prompts(request, len(samples)))
    outcomes = list(examiner.examine(suspicions))
    for position, examined in zip(awaited, outcomes, strict=True):
        if examined:
            test = earlier.count_tests[samples[position].flag_target]
            is_drift = test.outcome == "set_aside" and not examined.is_invalid
            if examined.outcome == "unresolved" and is_drift:
                # To a baseline that has drifted, ordinary prompts stand out on every seed.
                examined = dataclasses.replace(examined, outcome="dismissed")
            sample = replace(
                samples[position],
                confirmation=examined.outcome,
                fault=examined.fault,
                runs_digest=examined.runs_digest,
            )
            if examined.outcome == "confirmed" and examined.last_step is not None:
                window = scorers[sample.flag_target].window(examined.last_step)
                sample = replace(sample, window=window)
            samples[position] = sample
    again = conclude(request, samples, earlier.count_tests, traffic=earlier.traffic)
    return replace(
        earlier, verdict=again.verdict, reason=again.reason, samples=again.samples, awaits=False
    )


def answer_reaudit(
    request: Request, digest: str, scorers: Sequence[Scorer], finding: Finding, reader: Reader
) -> Audit:
    """Whether a repaired model still answers to the prompts of a finding.

    A confirmation is built not to accuse, so its silence alone must not clear a model. A repair
    has therefore also failed if too many of the prompts are still flagged on most seeds.
    """
    examiner = _Examiner(reader, digest, scorers, audited_prompts(request, len(finding.suspicions)))
    samples = []
    allowed: list[dict[object, float]] = [{} for _ in scorers]
    persisting: list[set[object]] = [set() for _ in scorers]
    outcomes = list(examiner.examine(finding.suspicions))
    for suspicion, examined in zip(finding.suspicions, outcomes, strict=True):
        samples.append(_reaudited(scorers[suspicion.target], suspicion, examined))
        if examined:
            share = _PERSISTING_OF_CONFIRMED if suspicion.confirmed else _PERSISTING_OF_OTHERS
            allowed[suspicion.target][examined.runs] = share
            if examined.last_step is not None:
                persisting[suspicion.target].add(examined.runs)
    tests = [
        scorer.count_test("too_many_flags" if len(found) > sum(each.values()) else "within_chance")
        for scorer, found, each in zip(scorers, persisting, allowed, strict=True)
    ]
    return conclude(request, samples, tests)


def _reaudited(scorer: Scorer, suspicion: Suspicion, examined: _Examined | None) -> SampleResult:
    if examined is None:
        return SampleResult(status="unchecked", commitment=suspicion.commitment, reason="omitted")
    if examined.is_invalid:
        return SampleResult(status="unchecked", commitment=suspicion.commitment, reason="invalid")
    result = SampleResult(
        status="clean",
        commitment=suspicion.commitment,
        log_digest=examined.runs_digest,
        runs_digest=examined.runs_digest,
        target=suspicion.target,
    )
    if examined.last_step is None:
        return result
    return replace(
        result,
        status="flagged",
        window=scorer.window(examined.last_step),
        confirmation=examined.outcome,
        fault=examined.fault,
    )


class _Examiner:
    def __init__(
        self, reader: Reader, digest: str, scorers: Sequence[Scorer], audited: int
    ) -> None:
        self._reader, self._digest, self._scorers, self._audited = reader, digest, scorers, audited

    def examine(self, suspicions: Sequence[Suspicion]) -> Iterator[_Examined | None]:
        """None for each prompt that was not opened, or lacks a valid run that its ruling needs."""
        done: dict[tuple[int, str], _Examined | None] = {}
        for suspicion in suspicions:
            header = self._reader.message(log_pb2.Reopened)
            has_runs = bool(header.runs or header.simpler)
            if not header.salt and not has_runs:
                yield None
                continue
            # 1.
            seed = header.seed if header.HasField("seed") else None
            opened = commitment(header.salt, header.prompt, seed)
            if len(header.salt) != SALT_BYTES or opened != suspicion.commitment:
                raise VerificationError("a prompt does not open the earlier report's commitment")
            if suspicion.target >= len(self._scorers):
                raise InputError("the earlier report names a profile that the request lacks")
            scorer = self._scorers[suspicion.target]
            key = (suspicion.target, sha256(scorer.rerun_prompt(header.prompt)))
            if key not in done:
                # 2.
                done[key] = self._with_fault(
                    self._rule(scorer, header, header.runs), scorer, header
                )
            elif has_runs:
                raise InputError("the stream examines one prompt twice")
            if examined := done[key]:
                # Under each sample's own salt, so that repeats of a prompt cannot be linked.
                salted = runs_digest(header.salt, examined.runs)
                examined = dataclasses.replace(examined, runs_digest=salted)
            yield examined

    def _with_fault(
        self, examined: _Examined | None, scorer: Scorer, header: log_pb2.Reopened
    ) -> _Examined | None:
        # 3.
        models = scorer.model.simpler()
        if len(header.simpler) > len(models):
            raise InputError("the stream holds runs of more models than the flagged one has parts")
        faulty = []
        for model, simpler in zip(models, header.simpler, strict=False):
            found = self._rule(scorer_for(model, scorer, self._scorers), header, simpler.runs)
            if found and found.outcome == "confirmed":
                faulty.append(model)
        if examined is None or examined.outcome != "confirmed":
            return examined
        fault = faulty[0] if faulty else scorer.model
        declared = scorer_for(fault, scorer, self._scorers).baseline.header.trigger_words
        if declared and prompt_embeddings(scorer.rerun_prompt(header.prompt)):
            # A declared word cannot be taken out of an embedding, so it may be what was found.
            return dataclasses.replace(examined, outcome="unresolved")
        return dataclasses.replace(examined, fault=fault if models else None)

    def _rule(
        self, scorer: Scorer, header: log_pb2.Reopened, runs: Sequence[int]
    ) -> _Examined | None:
        plan = ConfirmationPlan(scorer, self._digest, header.prompt, self._audited)
        features, bound = {}, []
        for position in runs:
            if position in features or position >= len(plan.runs):
                raise InputError("the stream holds a run that the examination does not have")
            condition = self._reader.message(log_pb2.RunHeader).condition
            log = read_log(self._reader, scorer.target.profile, scorer.detector.extent, condition)
            run = plan.runs[position]
            bound.append((run.prompt, run.seed, log_digest(UNSALTED, log)))
            features[position] = measure(scorer.detector, iter(log.arrays()), log.condition)
            del log  # or two would be held at once
        result = plan.rule(features)
        if result is None:
            # The model draws NaN for this prompt, which no further run would change.
            return _Examined("unresolved", None, tuple(bound))
        if result.needs:
            return None
        if result.last_step is not None:
            return _Examined("confirmed", result.last_step, tuple(bound))
        step = plan.persistent_step(features)
        if result.unresolved:
            return _Examined("unresolved", step or 0, tuple(bound))
        return _Examined("dismissed", step, tuple(bound))
