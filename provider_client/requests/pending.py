"""Which request waits for an answer, and which finding for a repair."""

import logging
from contextlib import suppress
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


def waiting_request(provider: Provider) -> Path:
    """The latest request in the home or its `requests` that lacks its final answer.

    If none does, it is the latest of all, so that a repeated command repeats its outcome.
    """
    names = [f"{kind}-*.json" for kind in get_args(RequestKind)]
    folders = (provider.home, provider.home / "requests")
    trusted = provider.policy.names("auditor")
    refused = provider.ledger.refusals()
    found: dict[str, tuple[int, float, datetime, Path]] = {}
    for path in sorted(path for folder in folders for name in names for path in folder.glob(name)):
        try:
            request, digest = provider.open_request(path), Signed.load(path).digest
        except SentinelError as error:
            logger.warning("%s is passed over: %s", path, error)
            continue
        left, tried = _stages_left(provider, request, digest), refused.get(digest)
        # One that was refused waits behind the new ones, and takes turns with its like.
        rank = (min(left, 1), -tried.timestamp()) if tried and left else (left, 0.0)
        found[digest] = (*rank, request.issued, path)
    if not found:
        raise InputError(
            f"{provider.home.resolve()} holds no request from {' or '.join(trusted.values())}; "
            "put its file there, or name it"
        )
    *others, (*_, path) = sorted(found.values())
    more = sum(left > 0 and not tried for left, tried, *_ in others)
    logger.info("answering %s", path)
    if more:
        logger.info("%d more requests wait; run this again to answer the next", more)
    return path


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
        return 2 if datetime.now(UTC) <= request.deadline else 0
    if stored.verified.earlier or not request.targets:
        return 0
    return int(request.traits.audits_logs and stored.verified.audit.needs_confirmation)
