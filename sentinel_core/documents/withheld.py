"""Splits an audit of traffic into what the auditor may see and what only the provider gets.

The auditor writes a calibration's prompts, so a sample's status could answer a question of its
choice about one user's prompt. It therefore learns the status of no sample outside a finding, and
the place in the traffic of none but the confirmed ones.
"""

from msgspec.structs import replace

from sentinel_core.documents.report import Audit, SampleResult
from sentinel_core.encoding import Record, decode, encode, sha256
from sentinel_core.errors import VerificationError


class _Opening(Record, frozen=True):
    # Without it, the digest could be used to test guesses at the statuses.
    salt: bytes
    samples: tuple[SampleResult, ...]


def withhold(audit: Audit, salt: bytes) -> tuple[Audit, bytes]:
    """The audit as it is signed, and the opening from which `opened` gives it back whole."""
    opening = encode(_Opening(salt, audit.samples))
    # A re-audit must be able to name what a repair has to answer for.
    shown = set(audit.open_questions() if audit.verdict == "suspect" else ())
    samples = [
        each if at in shown else _blank(each, audit) for at, each in enumerate(audit.samples)
    ]
    # Commitments are salted, so their order is a random one.
    movable = [each for each in samples if each.confirmation != "confirmed"]
    shuffled = iter(sorted(movable, key=lambda each: each.commitment))
    samples = [each if each.confirmation == "confirmed" else next(shuffled) for each in samples]
    return replace(audit, samples=tuple(samples), withheld=sha256(opening)), opening


def opened(audit: Audit, opening: bytes) -> Audit:
    """The audit with every status, and with its samples in the order of capture."""
    if audit.withheld is None:
        return audit
    if sha256(opening) != audit.withheld:
        raise VerificationError("these are not the statuses that the report withholds")
    return replace(audit, samples=decode(opening, _Opening, "the withheld statuses").samples)


def _blank(sample: SampleResult, audit: Audit) -> SampleResult:
    if sample.status == "unchecked":
        return sample
    own = sample.own_run
    return SampleResult(
        status="checked",
        commitment=sample.commitment,
        log_digest=sample.log_digest,
        target=sample.target,
        rerun=sample.rerun,
        # Of a baseline that is set aside, only the strongest flags keep theirs.
        own_run=own if own and audit.count_tests[own.target].outcome != "set_aside" else None,
    )
