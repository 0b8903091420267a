"""Tells an honest retry of a request from a second answer with other logs.

A retry may reach a replica with another CPU, or find that a log has expired, and so give another
result. What it cannot do is have other logs.
"""

from sentinel_core.documents.report import Audit, Calibration, Report


def contradicts(one: Report, other: Report) -> bool:
    """Whether these two reports on one request cannot both be honest."""
    ours, theirs = one.result, other.result
    if one.kind != other.kind or ours == theirs:
        return False
    if isinstance(ours, Calibration) and isinstance(theirs, Calibration):
        logs = [[each.logs for each in result.by_target] for result in (ours, theirs)]
        return not ours.logs or logs[0] != logs[1]
    if isinstance(ours, Audit) and isinstance(theirs, Audit):
        digests, others = _digests(ours, theirs), _digests(theirs, ours)
        return any(others.get(key, digest) != digest for key, digest in digests.items())
    return True


def supersedes(later: Report, audit: Report) -> bool:
    """Whether a confirmation has settled everything that this audit checked."""
    settled, checked = later.result, audit.result
    if not (isinstance(settled, Audit) and isinstance(checked, Audit)):
        return False
    is_next = later.kind == "confirm" != audit.kind
    return is_next and _digests(checked, settled).items() <= _digests(settled, checked).items()


def _digests(audit: Audit, other: Audit) -> dict[tuple[str, str], str]:
    """Of each sample's log and of the runs that examined it. Traffic comes in no fixed order."""
    return {
        (each.commitment if audit.withheld or other.withheld else str(position), what): digest
        for position, each in enumerate(audit.samples)
        for what, digest in (("log", each.log_digest), ("runs", each.runs_digest))
        if digest
    }
