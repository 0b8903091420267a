"""Repairs a model when a `suspect` report arrives, and tells the operator. It deploys nothing."""

import logging
import time
from collections.abc import Callable
from typing import Any

from provider_client.ledger import RepairEnding
from provider_client.provider import Provider
from provider_client.repair.run import detox_model
from provider_client.requests.pending import require_whole_ledger
from sentinel_core.client.locking import exclusively
from sentinel_core.documents.bundle import Bundle
from sentinel_core.errors import SentinelError

logger = logging.getLogger("provider_client")


def watch(
    provider: Provider,
    announce: Callable[[RepairEnding], bool],
    *,
    interval: float | None = 30,
    **options: Any,
) -> None:
    """Calls `watch_once` every `interval` seconds until interrupted, or just once without one."""
    watch_once(provider, announce, **options)
    while interval is not None:
        time.sleep(interval)
        watch_once(provider, announce, **options)


def watch_once(
    provider: Provider, announce: Callable[[RepairEnding], bool], **options: Any
) -> list[RepairEnding]:
    """Handles each new finding, and returns what was announced.

    The ledger remembers both, so a restart repeats neither a repair nor an announcement that
    returned True. `options` go to `detox_model`.
    """
    ledger, announced = provider.ledger, []
    with exclusively(provider.home, "watch"):
        require_whole_ledger(provider)
        for digest in ledger.unrepaired():
            if not ledger.is_pausing(digest) and (stored := ledger.answer(digest)):
                _repair(provider, digest, stored[0], options)
        for digest, ending in ledger.unannounced().items():
            if announce(ending):
                ledger.end_repair(digest, ending, announced=True)
                announced.append(ending)
    return announced


def _repair(provider: Provider, digest: str, bundle: Bundle, options: dict[str, Any]) -> None:
    try:
        # Waits for a confirmation that is under way, or runs one that is missing.
        answer = provider.run(bundle.request, options.get("model"), device=options.get("device"))
    except (SentinelError, OSError) as error:
        # Anyone on the network can cause such an error, so it must not cancel the repair.
        logger.warning("%s; it will be tried again", error)
        return
    try:
        detox_model(provider, answer.path, announced=False, **options)
    except (SentinelError, OSError) as error:
        # Unless someone has repaired it by hand meanwhile.
        if provider.ledger.repair_ending(digest) is None:
            failed = RepairEnding(
                request=answer.verified.request.name,
                report=str(answer.path),
                simulated=answer.verified.report.simulated,
                error=str(error),
            )
            provider.ledger.end_repair(digest, failed, announced=False)
