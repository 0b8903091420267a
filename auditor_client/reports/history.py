"""What the auditor's ledger knows of a report, beyond what the report itself says."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from auditor_client.standing import Standing
from sentinel_core.documents.report import Audit
from sentinel_core.documents.request import Target
from sentinel_core.verify.report import VerifiedReport


@dataclass(frozen=True, kw_only=True)
class History:
    """A report's place in the ledger: it re-audits or replays `earlier`, as `later` do it.

    A report is `replaced` if the ledger holds another result for its request, as once the flags
    of an audit have been examined.
    """

    standing: Standing
    replaced: bool
    earlier: Standing | None
    later: list[Standing]
    # Other requests whose finding about the same weights is still open, for any provider.
    open_findings: list[Standing] = field(default_factory=list)


def history_of(verified: VerifiedReport, standings: Sequence[Standing]) -> History | None:
    """None if the ledger does not hold the report's request."""
    by_digest = {each.digest: each for each in standings}
    standing = by_digest.get(verified.report.request_digest)
    if standing is None:
        return None
    results = standing.result_digests
    # A confirmation that is yet to be received is ahead of the ledger, and not at odds with it.
    own = {each.report.result_digest for each in (verified, verified.earlier) if each}
    parts = [verified.request.model_of(each) for each in _scored_targets(verified)]
    # A finding about a base, or about one adapter, holds for every model that contains it.
    models = {verified.report.model_digest}
    models |= {each.digest for model in parts for each in (model, *model.simpler())}
    return History(
        standing=standing,
        replaced=bool(results) and own.isdisjoint(results),
        earlier=by_digest.get(standing.follows or ""),
        later=[each for each in standings if each.follows == standing.digest],
        open_findings=[
            each
            for each in standings
            if each.state == "suspect" and each is not standing and models.intersection(each.faults)
        ],
    )


def _scored_targets(verified: VerifiedReport) -> list[Target]:
    if not isinstance(verified.report.result, Audit):
        return list(verified.targets)
    used = {each.target for each in verified.audit.samples}
    return [target for index, target in enumerate(verified.targets) if index in used]
