"""What the provider's earlier answers mean for a new one, and for how long their prompts stay."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from datetime import UTC, datetime, timedelta

from provider_client.ledger import ProviderLedger
from provider_client.requests.context import Answer, Context
from provider_client.requests.selection import LogSelection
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


def chance_flags(context: Context) -> set[bytes]:
    """The auditor's prompts that a challenge of this model flagged without finding anything."""
    request, prompts = context.request, set()
    for answer in _readable(context.stored_answer, context.ledger.answered()):
        asked = answer.verified.request
        is_alike = (asked.kind, asked.model_digest) == ("challenge", request.model_digest)
        if is_alike and answer.verified.audit.verdict != "suspect":
            flagged = answer.verified.audit.positions("flagged")
            prompts |= {asked.trials[at].prompt_bytes() for at in flagged}
    return prompts


def expire_prompts(
    ledger: ProviderLedger, stored: Callable[[str], Answer | None], days: float
) -> None:
    """Forgets flagged prompts after the spool's retention, unless an open finding needs them."""
    old = ledger.holding_prompts(datetime.now(UTC) - timedelta(days=min(days, 36_500)))
    findings = set(ledger.with_findings()).intersection(old)
    cleared = {
        sample.commitment
        for each in _readable(stored, ledger.answered() if findings else [])
        if each.verified.request.finding and each.verified.audit.verdict == "clean"
        for sample in each.verified.audit.samples
    }
    for digest in set(old) - findings:
        ledger.keep_only(digest, [])
    for answer in _readable(stored, sorted(findings)):
        verified = answer.verified
        needed = set(verified.audit.open_questions() if verified.request.targets else ())
        kept = [f for f in answer.flagged if f.position in needed and f.commitment not in cleared]
        if len(kept) < len(answer.flagged) or not kept:
            ledger.keep_only(verified.report.request_digest, kept)


def _readable(stored: Callable[[str], Answer | None], digests: list[str]) -> Iterator[Answer]:
    for digest in digests:
        # The policy may no longer accept an old answer's auditor or enclave.
        with suppress(VerificationError):
            if answer := stored(digest):
                yield answer
