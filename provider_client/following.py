"""A provider's routine, which runs by itself. Each round:

1. Fetch letters, and post those that wait and any offer that an auditor has not had.
2. Answer each request that the consent rules allow, and decline the others.
3. Offer the models that an audit has come across.
4. If asked to, repair what a finding is about, and offer the repair. It deploys nothing.

A round decides from the home alone, so the next one makes up for one that was killed.
"""

import logging
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from provider_client.agent import watch_once
from provider_client.ledger import RepairEnding
from provider_client.offering import model_name, offer_behind
from provider_client.provider import Provider
from provider_client.requests.context import Answer
from provider_client.requests.pending import Pending, requests_in
from sentinel_core.client.locking import exclusively
from sentinel_core.errors import ConsentError, SentinelError, TransportError, VerificationError

logger = logging.getLogger("provider_client")


def follow_once(
    provider: Provider,
    *,
    repair: bool = False,
    announce: Callable[[RepairEnding], bool] = lambda ending: True,
    **options: Any,
) -> list[Answer]:
    """One round, and its answers. Models stay loaded in `provider` for the next.

    `options` go to `Provider.run`. `announce` is told of each repair, as in `watch`.
    """
    with exclusively(provider.home, "follow"):
        provider.refresh()
        # 1.
        try:
            provider.correspondence.exchange()
            provider.correspondence.send_new_offers()
        except SentinelError as error:
            logger.warning("%s", error)

        answers = []
        for pending in requests_in(provider):
            # 2.
            if answer := _answer(provider, pending, options):
                answers.append(answer)
            # 3.
            if answer or not pending.stages:
                try:
                    _offer_added(provider, pending)
                except SentinelError as error:
                    logger.warning("a model that an audit added is not offered: %s", error)
            if not pending.stages:
                _file_away(provider, pending)

        # 4.
        def offer_and_announce(ending: RepairEnding) -> bool:
            if ending.offer:
                provider.correspondence.send(ending.offer)
            return announce(ending)

        if repair:
            watch_once(provider, offer_and_announce, device=options.get("device"))
    return answers


def _answer(provider: Provider, pending: Pending, options: dict[str, Any]) -> Answer | None:
    period, ledger = pending.request.period, provider.ledger
    is_early = period is not None and datetime.now(UTC) < period.until
    if not pending.stages or is_early or ledger.is_pausing(pending.digest):
        return None
    try:
        answer = provider.run(pending.path, **options)
    except ConsentError as error:
        logger.warning("%s is declined: %s", pending.request.name, error)
        with suppress(SentinelError):
            provider.correspondence.decline(pending.path, str(error))
        return None
    except (SentinelError, OSError, RuntimeError) as error:
        logger.warning("%s will be tried again later: %s", pending.request.name, error)
        # `run` has noted the other kinds. A GPU that is out of memory raises a RuntimeError.
        if isinstance(error, TransportError | VerificationError | RuntimeError):
            ledger.note_refusal(pending.digest)
        return None
    is_open = pending.request.traits.audits_logs and answer.verified.earlier is None
    if is_open and answer.verified.audit.needs_confirmation:
        # Its flags need a model that is not at hand.
        ledger.note_refusal(pending.digest)
    return answer


def _offer_added(provider: Provider, pending: Pending) -> None:
    """With an offer, the auditor can also challenge or inspect a model that an audit added."""
    answer = provider.stored_answer(pending.digest) if pending.request.kind == "traffic" else None
    if answer is None:
        return
    verified, like = answer.verified, provider.ledger.offer(pending.request.model_digest)
    for position, target in enumerate(verified.audit.added, start=len(verified.request.targets)):
        parts = verified.request.model_of(target)
        if provider.ledger.offer(parts.digest):
            continue
        words = provider.trigger_words(verified, position)
        offer = replace(
            offer_behind(verified, parts.digest, like),
            model_digest=parts.digest,
            parts=parts,
            trigger_words=len(words),
            former_digests=(),
            replaces=None,
            name=model_name(provider.models, parts.digest)[-200:],
        )
        if target.detector.parent is None:
            offer = replace(offer, parent=None, probe=None)
        path = provider.home / "offers" / f"{parts.digest[:16]}.json"
        provider.correspondence.send(provider.publish(offer, path, words))


def _file_away(provider: Provider, pending: Pending) -> None:
    """So that a round takes no longer after a year of requests."""
    if pending.path.parent == (folder := provider.home / "requests"):
        (folder / "done").mkdir(exist_ok=True)
        pending.path.replace(folder / "done" / pending.path.name)
