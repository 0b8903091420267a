"""Checks a provider's disclosure against the commitments of a finding, and keeps it."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from auditor_client.reports.history import standings_in
from auditor_client.standing import Standing
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.disclosure import (
    DISCLOSURE_LIMITS,
    DisclosedSample,
    Disclosure,
    disclosable,
)
from sentinel_core.documents.report import Audit
from sentinel_core.documents.signing import Signed
from sentinel_core.encoding import encode
from sentinel_core.errors import InputError, SentinelError, VerificationError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.limits import MIB
from sentinel_core.logs.prompt import prompt_texts
from sentinel_core.verify.policy import Policy, policy_path
from sentinel_core.verify.report import VerifiedReport, verify_bundle

logger = logging.getLogger("auditor_client")
# None is ever replaced, since each is evidence. So a provider must not be able to fill the disk.
KEPT_PER_FINDING = 16
# The states of a request whose final report may still be on its way.
_AWAITING = ("open", "overdue", "incomplete")


@dataclass(frozen=True, kw_only=True, repr=False)
class Accepted:
    """A disclosure that is kept at `path`, and the `report` whose commitments it opens.

    `samples` are by their number in that report.
    """

    path: Path
    report: Path
    verified: VerifiedReport
    samples: dict[int, DisclosedSample]

    @property
    def request(self) -> str:
        return self.verified.request.name


def accept_disclosure(
    disclosure: PathLike | Signed,
    home: PathLike = ".",
    *,
    report: PathLike | None = None,
    policy: PathLike | Policy | None = None,
) -> Accepted:
    """Verifies a disclosure, and keeps it in `home`, so that the report's page shows it.

    `home` supplies what is left out: the policy, and the report from its ledger. No key is needed.
    """
    home = Path(home)
    rules = policy or policy_path(home, "auditor")
    rules = rules if isinstance(rules, Policy) else Policy.load(rules)
    signed = disclosure if isinstance(disclosure, Signed) else Signed.load(disclosure)
    document = _verified(signed, rules)
    source = Path(report) if report else _report_of(_standing(document, home), home)
    verified = verify_bundle(Bundle.load(source), rules)
    samples = _opened(document, signed.signer, verified)
    path = _keep(signed, verified.request.name, home)
    return Accepted(path=path, report=source, verified=verified, samples=samples)


def keep_disclosure(signed: Signed, home: Path, policy: Policy) -> Path:
    """Accepts a disclosure from the relay, where it can overtake its report.

    It is then kept on its signature alone. A page checks the commitments in any case.
    """
    standing = _standing(_verified(signed, policy), home)
    if standing and standing.provider == signed.signer and standing.state in _AWAITING:
        return _keep(signed, standing.request, home)
    return accept_disclosure(signed, home, policy=policy).path


def disclosed_samples(verified: VerifiedReport, home: Path) -> dict[int, DisclosedSample]:
    """What the disclosures in `home` open of this report, verified again, by position.

    Of a sample that was disclosed more than once, it has the latest pictures.
    """
    result, provider = verified.report.result, verified.report.provider
    if not (isinstance(result, Audit) and disclosable(result)):
        return {}
    found = []
    for path in _kept(verified.request.name, home):
        try:
            document = Signed.load(path).verify(Disclosure, [provider])
            opened = _opened(document, provider, verified)
        except SentinelError as error:
            logger.warning("%s is left out: %s", path, error)
            continue
        found += [(bool(each.pictures), document.time, at, each) for at, each in opened.items()]
    latest = {at: each for *_, at, each in sorted(found, key=lambda entry: entry[:2])}
    return dict(sorted(latest.items()))


def _opened(
    document: Disclosure, signer: str, verified: VerifiedReport
) -> dict[int, DisclosedSample]:
    report, name = verified.report, verified.request.name
    if signer != report.provider:
        raise VerificationError(f"the disclosure is signed by another provider than that of {name}")
    for field in ("request_digest", "provider", "auditor", "model_digest", "simulated"):
        if getattr(document, field) != getattr(report, field):
            raise VerificationError(f"the disclosure and the report {name} differ in their {field}")
    findings = disclosable(report.result) if isinstance(report.result, Audit) else {}
    for each in document.samples:
        if each.commitment not in findings:
            raise VerificationError(
                f"a disclosed prompt opens no commitment of a finding in {name}, so it is not a "
                "prompt that the report accuses"
            )
        # Refused now, so that a prompt in no known form cannot cost the reader the page.
        prompt_texts(each.prompt)
    return {findings[each.commitment]: each for each in document.samples}


def _verified(signed: Signed, policy: Policy) -> Disclosure:
    if len(encode(signed)) > DISCLOSURE_LIMITS.file_bytes:
        most = DISCLOSURE_LIMITS.file_bytes // MIB
        raise InputError(f"the disclosure is over the limit of {most} MiB")
    return signed.verify(Disclosure, policy.names("provider"))


def _standing(document: Disclosure, home: Path) -> Standing | None:
    standings = standings_in(home, datetime.now(UTC))
    return next((each for each in standings if each.digest == document.request_digest), None)


def _report_of(standing: Standing | None, home: Path) -> Path:
    if standing and "suspect" in standing.results:
        # In a conflict, there are several.
        return standing.reports[standing.results.index("suspect")]
    raise InputError(
        f"the ledger in {home.resolve()} holds no finding for this disclosure's request; run "
        "`sentinel auditor receive` first, or name the report with --report"
    )


def _keep(signed: Signed, request: str, home: Path) -> Path:
    path = home / "disclosures" / f"{request}-{signed.digest[:16]}.disclosure.json"
    if len({*_kept(request, home), path}) > KEPT_PER_FINDING:
        raise InputError(
            f"{path.parent} already holds {KEPT_PER_FINDING} disclosures for {request}; move some "
            "away to accept another"
        )
    write_atomically(path, signed.to_file(), private=True)
    return path


def _kept(request: str, home: Path) -> list[Path]:
    return sorted((home / "disclosures").glob(f"{request}-*.disclosure.json"))
