"""What the auditor's home knows of a report, beyond what the report itself says."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from auditor_client.ledger import FILE_NAME, AuditorLedger
from auditor_client.reports.findings import ModelFinding
from auditor_client.standing import Standing
from sentinel_core.documents.disclosure import DisclosedSample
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


@dataclass(frozen=True, kw_only=True)
class Known:
    """What a home may know even of a report that its ledger does not hold.

    That is other requests' `findings` about the same weights, at any provider, the `names` of the
    provider's models by digest, and the samples that it has `disclosed`, by position.
    """

    findings: Sequence[ModelFinding] = ()
    names: Mapping[str, str] = field(default_factory=dict)
    disclosed: Mapping[int, DisclosedSample] = field(default_factory=dict)

    @property
    def open_findings(self) -> list[str]:
        """The names of the requests whose finding is still open."""
        names = (name for each in self.findings if each.is_open for name in each.requests)
        return list(dict.fromkeys(names))


def standings_in(home: Path, now: datetime) -> list[Standing]:
    """Empty for a home without a ledger, where opening one would make one."""
    return AuditorLedger(home).standings(now) if (home / FILE_NAME).exists() else []


def history_of(verified: VerifiedReport, standings: Sequence[Standing]) -> History | None:
    """None if the ledger does not hold the report's request."""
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
