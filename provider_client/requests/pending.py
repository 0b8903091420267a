"""Which request waits for an answer, and which finding for a repair."""

import logging
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import get_args

from provider_client.provider import Provider
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.kinds import RequestKind
from sentinel_core.documents.report import calls_for_repair
from sentinel_core.documents.request import Request
from sentinel_core.documents.signing import Signed
from sentinel_core.errors import DamagedFileError, InputError, SentinelError
from sentinel_core.verify.report import verify_bundle

logger = logging.getLogger("provider_client")


@dataclass(frozen=True)
class Pending:
    """A request in the home. `stages` is 2 without an answer, and 1 without its confirmation."""

    request: Request
    digest: str
    path: Path
    stages: int


def requests_in(provider: Provider) -> list[Pending]:
    """The requests in the home and its `requests`, the oldest first."""
    names = [f"{kind}-*.json" for kind in get_args(RequestKind)]
    folders = (provider.home, provider.home / "requests")
    provider.correspondence.read_withdrawals()
    found = {}
    for path in sorted(path for folder in folders for name in names for path in folder.glob(name)):
        try:
            request, digest = provider.open_request(path), Signed.load(path).digest
            found[digest] = Pending(request, digest, path, _stages_left(provider, request, digest))
        except SentinelError as error:
            logger.warning("%s is passed over: %s", path, error)
    return sorted(found.values(), key=lambda each: each.request.issued)


def waiting_request(provider: Provider) -> Path:
    """The latest request that lacks its final answer, of those in the home and at the relay.

    If none does, it is the latest of all, so that a repeated command repeats its outcome.
    """
    provider.correspondence.exchange(quietly=True)
    refused, found = provider.ledger.refusals(), requests_in(provider)
    if not found:
        auditors = " or ".join(provider.policy.names("auditor").values())
        raise InputError(
            f"{provider.home.resolve()} holds no request from {auditors}; put its file there, or "
            "name it"
        )

    def rank(each: Pending) -> tuple[int, float]:
        # One that was refused waits behind the new ones, and takes turns with its like.
        tried = refused.get(each.digest)
        return (1, -tried.timestamp()) if tried and each.stages else (each.stages, 0)

    *others, chosen = sorted(found, key=rank)
    logger.info("answering %s", chosen.path)
    if more := sum(each.stages > 0 and each.digest not in refused for each in others):
        logger.info("%d more requests wait; run this again to answer the next", more)
    return chosen.path


def latest_finding(provider: Provider) -> Path:
    """The report of the latest answer that calls for a repair."""
    require_whole_ledger(provider)
    for answer in filter(None, map(provider.stored_answer, provider.ledger.answered())):
        if calls_for_repair(answer.verified.report.result):
            logger.info("this is about the finding of %s", answer.verified.request.name)
            return answer.path
    raise InputError("no request that this provider has answered calls for a repair")


def require_whole_ledger(provider: Provider) -> None:
    """Raises if the home holds the report of a finding that its ledger has lost."""
    answered = set(provider.ledger.answered())
    requests = {path.name.rsplit("-", 1)[0].removesuffix("-confirm") for path in _reports(provider)}
    if len(requests) <= len(answered):
        return
    for path in _reports(provider):
        with suppress(SentinelError):
            report = verify_bundle(Bundle.load(path), provider.policy).report
            if calls_for_repair(report.result) and report.request_digest not in answered:
                break
    else:
        return
    raise DamagedFileError(
        f"the ledger provider.sqlite has lost the finding in {path}. Restore it from a backup, or "
        "ask the auditor to calibrate and audit again, and then move that report away"
    )


def _reports(provider: Provider) -> list[Path]:
    return sorted((provider.home / "reports").glob("*.report.json"))


def _stages_left(provider: Provider, request: Request, digest: str) -> int:
    """Flags that cannot be confirmed here must not keep a new request waiting."""
    stored = provider.stored_answer(digest)
    if stored is None:
        is_over = datetime.now(UTC) > request.deadline
        return 0 if is_over or provider.ledger.is_called_off(request, digest) else 2
    if stored.verified.earlier or not request.targets:
        return 0
    return int(request.traits.audits_logs and stored.verified.audit.needs_confirmation)
