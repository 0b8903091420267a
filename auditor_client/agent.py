"""An auditor's routine, which runs by itself. Each round:

1. Collect reports, and then letters, which may be about them.
2. Ask for a calibration of each new offer, and for a re-audit of each repair.
3. Ask for the audits of traffic that are due.
4. Announce what needs a person, once.

A round decides from the ledger alone, so the next one makes up for one that was killed.
"""

import logging
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import Any

from auditor_client.auditor import Auditor, Issued
from auditor_client.offers import KeptOffer
from auditor_client.planning.trials import Prompts
from auditor_client.standing import Standing
from sentinel_core.client.locking import exclusively
from sentinel_core.errors import InputError, SentinelError

logger = logging.getLogger("auditor_client")
# Before asking again for what was declined, or left undecided.
_PAUSE = timedelta(days=1)
_LONGEST_SILENCE = timedelta(days=7)


@dataclass
class Round:
    """What one round did, and what it could not do."""

    issued: list[Issued] = field(default_factory=list)
    announced: list[Standing] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)

    @contextmanager
    def trying(self, what: str) -> Iterator[None]:
        """One provider's trouble must not stop the others' audits."""
        try:
            yield
        except (SentinelError, OSError) as error:
            self.problems.append(f"{what}: {error}")


def watch_once(
    auditor: Auditor,
    announce: Callable[[Standing], bool] = lambda standing: True,
    *,
    prompts: Prompts | None = None,
    parents: Collection[str] = (),
    **calibration: Any,
) -> Round:
    """One round. What `announce` returns True for is not announced again.

    `prompts` and `calibration` go to `request_calibration` for a provider's first baseline, which
    later ones repeat. With `parents`, an offer's parent must have one of these digests.
    """
    done = Round()
    with exclusively(auditor.home, "watch"):
        # 1.
        with done.trying("the appliance"):
            received = auditor.receive()
            done.problems += [*received.rejected, *received.unreachable]
        with done.trying("the relay"):
            auditor.correspondence.exchange()
        standings = auditor.status()
        for key, name in auditor.policy.names("provider").items():
            with done.trying(name):
                own = [each for each in standings if each.provider == key]
                provider = _Provider(
                    auditor, key, own, {"prompts": prompts, **calibration}, parents
                )
                # 2.
                for kept in provider.offers:
                    with done.trying(f"{name}, model {kept.offer.model_digest[:16]}"):
                        done.issued += provider.follow_up(kept)
                # 3.
                done.issued += provider.audit_traffic()
        # 4.
        told = auditor.ledger.announced()
        for each in standings:
            is_news = each.needs_attention and (each.digest, each.state) not in told
            if is_news and _needs_a_person(each, standings) and announce(each):
                auditor.ledger.add_announced(each.digest, each.state)
                done.announced.append(each)
    return done


def _needs_a_person(standing: Standing, standings: list[Standing]) -> bool:
    """A confirmation that is under way does not, and neither do a few days without traffic."""
    if standing.state != "incomplete":
        return True
    if standing.kind == "traffic" and standing.served == 0:
        # An empty period stays due, so these all start at the same time. Capture may have died.
        alike = (
            s for s in standings if (s.provider, s.since) == (standing.provider, standing.since)
        )
        return standing.issued - next(alike).issued >= _LONGEST_SILENCE
    return standing.reason != "awaiting_confirmation"


class _Provider:
    """What is due from one provider. `standings` are those of its requests."""

    def __init__(
        self,
        auditor: Auditor,
        key: str,
        standings: list[Standing],
        first_calibration: dict[str, Any],
        parents: Collection[str],
    ) -> None:
        self._auditor, self._key, self._standings = auditor, key, standings
        self._first_calibration, self._parents = first_calibration, parents
        self._now = datetime.now(UTC)
        self.offers = auditor.correspondence.offers(key)
        simulated = auditor.policy.simulated is not None
        self._baselines = auditor.ledger.calibrated(key, simulated=simulated)
        self._open_faults = {
            f for each in standings if each.state == "suspect" for f in each.faults
        }

    def follow_up(self, kept: KeptOffer) -> list[Issued]:
        offer = kept.offer
        # A re-audit needs a baseline of the repaired model's own.
        if not self._has_baseline(kept, or_added=offer.replaces is None):
            return [self._calibrate(kept)] if self._may_ask("calibrate", kept) else []
        return [
            self._auditor.request_reaudit(kept.path, each.reports[0])
            for each in self._standings
            if each.state == "suspect"
            and each.follows is None
            and offer.replaces in each.faults
            and self._may_ask("reaudit", kept, each.digest)
        ]

    def audit_traffic(self) -> list[Issued]:
        order = self._auditor.ledger.order(self._key)
        earlier = [each for each in self._standings if each.kind == "traffic"]
        if order is None or order.every is None or any(each.state == "open" for each in earlier):
            return []
        if earlier and self._now < earlier[-1].issued + order.every:
            return []
        # An audit covers every model in the traffic, whichever offer it names.
        for kept in reversed(self.offers):
            if self._has_baseline(kept) and kept.offer.replaces not in self._open_faults:
                options: dict[str, Any] = order.options
                return [self._auditor.request_traffic(kept.path, **options)]
        return []

    def _has_baseline(self, kept: KeptOffer, *, or_added: bool = False) -> bool:
        offer = kept.offer
        wanted = {offer.probe.id} if offer.probe else {each.id for each in offer.profiles}
        parent = offer.parent and offer.parent.digest
        return any(
            each.model.digest in offer.digests
            and each.target.profile.id in wanted
            and (each.target.detector.parent and each.target.detector.parent.digest) == parent
            and (or_added or not each.was_added)
            for each in self._baselines
        )

    def _may_ask(self, kind: str, kept: KeptOffer, follows: str | None = None) -> bool:
        subject = (kind, kept.offer.model_digest, follows)
        earlier = [s for s in self._standings if (s.kind, s.model_digest, s.follows) == subject]
        if not earlier:
            return True
        last = earlier[-1]
        if last.state in ("calibrated", "withdrawn"):
            # The model has since been offered in another way.
            return kept.offer.issued is not None and last.issued < kept.offer.issued < self._now
        is_undecided = last.state in ("overdue", "declined", "incomplete", "conflict", "disproved")
        return is_undecided and self._now >= last.issued + _PAUSE

    def _calibrate(self, kept: KeptOffer) -> Issued:
        given: dict[str, Any] = {}
        if kept.offer.parent and self._parents:
            if kept.offer.parent.digest not in self._parents:
                raise InputError(f"its parent {kept.offer.parent.digest} is none that you trust")
            given["parent"] = kept.offer.parent.digest
        if any(each.source == "auditor" for each in self._baselines):
            return self._auditor.repeat_calibration(kept.path, **given)
        return self._auditor.request_calibration(kept.path, **self._first_calibration | given)
