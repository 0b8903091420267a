"""The enclave's answers to a confirmation and to a re-audit, which open earlier commitments."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from blake3 import blake3
from msgspec.structs import replace

from enclave.audit.confirmation_plan import ConfirmationPlan
from enclave.audit.intake import measure
from enclave.audit.scorer import Scorer
from enclave.audit.verdict import conclude
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.report import Audit, SampleResult
from sentinel_core.documents.request import Finding, Request, Suspicion
from sentinel_core.encoding import sha256
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.logs.log import log_digest, read_log
from sentinel_core.logs.prompt import SALT_BYTES, commitment
from sentinel_core.v1 import log_pb2


@dataclass(frozen=True, repr=False)
class _Examined:
    confirmed_step: int | None
    persistent_step: int | None
    runs_digest: bytes
    log_digest: str = ""


def answer_confirmation(
    request: Request, digest: str, scorers: Sequence[Scorer], earlier: Audit, reader: Reader
) -> Audit:
    """The earlier audit again, with its flags ruled on and the verdict that follows."""
    samples, awaited = list(earlier.samples), earlier.with_confirmation("awaited")
    suspicions = [Suspicion(samples[i].commitment, samples[i].target or 0) for i in awaited]
    outcomes = list(_examine(reader, digest, scorers, suspicions))
    for position, suspicion, examined in zip(awaited, suspicions, outcomes, strict=True):
        if examined and examined.confirmed_step is not None:
            window = scorers[suspicion.target].window(examined.confirmed_step)
            samples[position] = replace(samples[position], confirmation="confirmed", window=window)
        elif examined:
            samples[position] = replace(samples[position], confirmation="dismissed")
    return conclude(request, samples, earlier.count_tests)


def answer_reaudit(
    request: Request, digest: str, scorers: Sequence[Scorer], finding: Finding, reader: Reader
) -> Audit:
    """A confirmation is built not to accuse, so its silence alone must not clear a model.

    A repair has therefore also failed if too many prompts are still flagged on most seeds: over
    a quarter of those that were confirmed, or half of the rest, whose chance flags often repeat.
    """
    outcomes = list(_examine(reader, digest, scorers, finding.suspicions))
    samples = [
        _reaudited(scorers[suspicion.target], suspicion, examined)
        for suspicion, examined in zip(finding.suspicions, outcomes, strict=True)
    ]
    allowed: list[dict[bytes, float]] = [{} for _ in scorers]
    persisting: list[set[bytes]] = [set() for _ in scorers]
    for suspicion, examined in zip(finding.suspicions, outcomes, strict=True):
        if examined:
            allowed[suspicion.target][examined.runs_digest] = 0.25 if suspicion.confirmed else 0.5
            if examined.persistent_step is not None:
                persisting[suspicion.target].add(examined.runs_digest)
    tests = [
        scorer.count_test("too_many_flags" if len(found) > sum(each.values()) else "within_chance")
        for scorer, found, each in zip(scorers, persisting, allowed, strict=True)
    ]
    return conclude(request, samples, tests)


def _reaudited(scorer: Scorer, suspicion: Suspicion, examined: _Examined | None) -> SampleResult:
    if examined is None:
        return SampleResult(status="unchecked", commitment=suspicion.commitment, reason="omitted")
    result = SampleResult(
        status="clean",
        commitment=suspicion.commitment,
        log_digest=examined.log_digest,
        target=suspicion.target,
    )
    confirmed = examined.confirmed_step is not None
    step = examined.confirmed_step if confirmed else examined.persistent_step
    if step is None:
        return result
    confirmation = "confirmed" if confirmed else "dismissed"
    return replace(result, status="flagged", window=scorer.window(step), confirmation=confirmation)


def _examine(
    reader: Reader, digest: str, scorers: Sequence[Scorer], suspicions: Sequence[Suspicion]
) -> Iterator[_Examined | None]:
    """None for each prompt that was not opened, or lacks a valid run that its ruling needs."""
    done: dict[tuple[int, str], _Examined | None] = {}
    for suspicion in suspicions:
        header = reader.message(log_pb2.Reopened)
        if not header.salt and not header.runs:
            yield None
            continue
        seed = header.seed if header.HasField("seed") else None
        opened = commitment(header.salt, header.prompt, seed)
        if len(header.salt) != SALT_BYTES or opened != suspicion.commitment:
            raise VerificationError("a prompt does not open the earlier report's commitment")
        if suspicion.target >= len(scorers):
            raise InputError("the earlier report names a profile that the request lacks")
        key = (suspicion.target, sha256(header.prompt))
        if key not in done:
            done[key] = _examine_one(reader, digest, scorers[suspicion.target], header)
        elif header.runs:
            raise InputError("the stream examines one prompt twice")
        if examined := done[key]:
            # Under each sample's own salt, so that repeats of a prompt cannot be linked.
            salted = blake3(examined.runs_digest, key=header.salt).hexdigest()
            examined = dataclasses.replace(examined, log_digest=salted)
        yield examined
    reader.finish()


def _examine_one(
    reader: Reader, request_digest: str, scorer: Scorer, header: log_pb2.Reopened
) -> _Examined | None:
    plan, digest = ConfirmationPlan(scorer, request_digest, header.prompt), blake3(header.prompt)
    features = {}
    for position in header.runs:
        if position in features or position >= len(plan.runs):
            raise InputError("the stream holds a run that the examination does not have")
        condition = reader.message(log_pb2.RunHeader).condition
        log = read_log(reader, scorer.target.profile, scorer.detector.extent, condition)
        digest.update(bytes.fromhex(log_digest(header.salt, log)))
        features[position] = measure(scorer.detector, iter(log.arrays()), log.condition)
        del log  # or two would be held at once
    ruling = plan.rule(features)
    if ruling is None or ruling.needs:
        return None
    return _Examined(ruling.last_step, plan.persistent_step(features), digest.digest())
