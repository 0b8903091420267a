"""What the auditor's ledger knows of a report, beyond what the report itself says."""

from collections.abc import Sequence
from dataclasses import dataclass

from auditor_client.standing import Standing
from sentinel_core.verify.report import VerifiedReport


@dataclass(frozen=True, kw_only=True)
class History:
    """`earlier` is the request that this one re-audits or replays. `later` do that to this one.

    A report is `replaced` if the ledger holds another result for its request, as once the flags
    of an audit have been examined.
    """

    standing: Standing
    replaced: bool
    earlier: Standing | None
    later: list[Standing]


def history_of(verified: VerifiedReport, standings: Sequence[Standing]) -> History | None:
    by_digest = {each.digest: each for each in standings}
    standing = by_digest.get(verified.report.request_digest)
    if standing is None:
        return None
    results = standing.result_digests
    # A confirmation that is yet to be received is ahead of the ledger, and not at odds with it.
    own = {each.report.result_digest for each in (verified, verified.earlier) if each}
    return History(
        standing=standing,
        replaced=bool(results) and own.isdisjoint(results),
        earlier=by_digest.get(standing.follows or ""),
        later=[each for each in standings if each.follows == standing.digest],
    )
