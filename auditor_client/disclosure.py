"""Checks a provider's disclosure against the commitments of a finding, and keeps it."""

import logging
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from auditor_client.reports.history import standings_in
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
    if len(encode(signed)) > DISCLOSURE_LIMITS.file_bytes:
        most = DISCLOSURE_LIMITS.file_bytes // MIB
        raise InputError(f"the disclosure is over the limit of {most} MiB")
    document = signed.verify(Disclosure, rules.names("provider"))
    source = Path(report) if report else _report_for(document, home)
    verified = verify_bundle(Bundle.load(source), rules)
    samples = _opened(document, signed.signer, verified)
    path = home / "disclosures" / f"{verified.request.name}-{signed.digest[:16]}.disclosure.json"
    if len({*_kept(verified, home), path}) > KEPT_PER_FINDING:
        raise InputError(
            f"{path.parent} already holds {KEPT_PER_FINDING} disclosures for "
            f"{verified.request.name}; move some away to accept another"
        )
    write_atomically(path, signed.to_file(), private=True)
    return Accepted(path=path, report=source, verified=verified, samples=samples)


def disclosed_samples(verified: VerifiedReport, home: Path) -> dict[int, DisclosedSample]:
    """What the disclosures in `home` open of this report, verified again, by position.

    Of a sample that was disclosed more than once, it has the latest pictures.
    """
    result, provider = verified.report.result, verified.report.provider
    found = []
    for path in _kept(verified, home) if isinstance(result, Audit) and disclosable(result) else ():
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


def _report_for(document: Disclosure, home: Path) -> Path:
    for standing in standings_in(home, datetime.now(UTC)):
        if standing.digest != document.request_digest:
            continue
        # In a conflict, there are several.
        for path, result in zip(standing.reports, standing.results, strict=True):
            if result == "suspect":
                return path
    raise InputError(
        f"the ledger in {home.resolve()} holds no finding for this disclosure's request; run "
        "`sentinel auditor receive` first, or name the report with --report"
    )


def _kept(verified: VerifiedReport, home: Path) -> list[Path]:
    return sorted((home / "disclosures").glob(f"{verified.request.name}-*.disclosure.json"))
