"""What the provider's earlier answers mean for a new one, and for how long their prompts stay."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from provider_client.ledger import ProviderLedger
from provider_client.requests.context import Answer, Context
from provider_client.requests.selection import LogSelection
from sentinel_core.documents.request import Trial
from sentinel_core.errors import VerificationError


def files_behind_findings(context: Context) -> set[str]:
    """The names of the captured logs that a report has shown the auditor to be triggered.

    Leaving out every log with an equal prompt would let the auditor test guesses at private ones.
    """
    names = set()
    for answer in _readable(context.stored_answer, context.ledger.with_findings()):
        verified = answer.verified
        if verified.request.period:
            digest = verified.report.request_digest
            sent = LogSelection(
                verified.request, digest, context.spool, context.identity
            ).sent_paths
            names |= {sent[at].name for at in verified.audit.findings() if at < len(sent)}
    return names


def flagged_before(context: Context) -> list[bool]:
    """For each trial, whether a challenge that found nothing has flagged its like on this model."""
    request, seen = context.request, set[object]()
    for answer in _readable(context.stored_answer, context.ledger.answered()):
        asked = answer.verified.request
        is_alike = (asked.kind, asked.model_digest) == ("challenge", request.model_digest)
        if is_alike and answer.verified.audit.verdict != "suspect":
            for position in answer.verified.audit.positions("flagged"):
                seen |= _likenesses(asked.trials[position])
    return [not seen.isdisjoint(_likenesses(each)) for each in request.trials]


def _likenesses(trial: Trial) -> set[object]:
    """A chance flag comes back with its seed, and with its words however they are spaced."""
    words = tuple(re.findall(r"\w+", trial.prompt.casefold()))
    return {trial.seed % 2**32, words} - {()}


def expire_prompts(
    ledger: ProviderLedger, stored: Callable[[str], Answer | None], days: float
) -> None:
    """Forgets flagged prompts after the spool's retention, unless an open finding needs them."""
    old = ledger.holding_prompts(datetime.now(UTC) - timedelta(days=min(days, 36_500)))
    findings = set(ledger.with_findings()).intersection(old)
    answers = [each.verified for each in _readable(stored, ledger.answered() if findings else [])]
    disproved = {
        order.replay.request_digest
        for each in answers
        if (order := each.request.inspection)
        and order.replay
        and each.inspection.reason == "replay_mismatch"
    }
    repaired = {
        (each.request.finding.request_digest, each.request.finding.fault)
        for each in answers
        if each.request.finding
        and each.audit.verdict == "clean"
        and each.report.request_digest not in disproved
    }
    for digest in set(old) - findings:
        ledger.keep_only(digest, [])
    for answer in _readable(stored, sorted(findings)):
        verified, digest = answer.verified, answer.verified.report.request_digest
        faults = {(digest, each.digest) for each in verified.faulty_models}
        is_closed = faults <= repaired or (digest, None) in repaired
        is_open = verified.opens_finding and verified.request.targets and not is_closed
        needed = set(verified.audit.open_questions() if is_open else ())
        kept = [each for each in answer.flagged if each.position in needed]
        if len(kept) < len(answer.flagged) or not kept:
            ledger.keep_only(digest, kept)


def _readable(stored: Callable[[str], Answer | None], digests: list[str]) -> Iterator[Answer]:
    for digest in digests:
        # The policy may no longer accept an old answer's auditor or enclave.
        with suppress(VerificationError):
            if answer := stored(digest):
                yield answer
