"""The auditor's dealings with providers apart from reports: offers, orders and notices."""

import logging
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import assert_never

from auditor_client.disclosure import keep_disclosure
from auditor_client.ledger import AuditorLedger, StandingOrder
from auditor_client.offers import KeptOffer, keep_offer, kept_offers
from auditor_client.standing import Standing
from sentinel_core.client.network.mail import Mail
from sentinel_core.documents.exchange.relay import REASON_CHARACTERS, Letter, Notice
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.files import write_atomically
from sentinel_core.verify.policy import Policy

logger = logging.getLogger("auditor_client")
_SHORTEST_INTERVAL = timedelta(hours=1)


class Correspondence:
    """`mail` is the way to the relay. A `provider` is given by its name or its key."""

    def __init__(
        self, home: Path, identity: Identity, policy: Policy, ledger: AuditorLedger, mail: Mail
    ) -> None:
        self._home, self._identity, self._policy, self._ledger = home, identity, policy, ledger
        self.mail = mail

    def exchange(self, *, quietly: bool = False) -> None:
        self.mail.exchange(self._store, quietly=quietly)

    def provider_key(self, provider: str | None) -> str:
        """Without a `provider`, the policy must have just one."""
        names = self._policy.names("provider")
        wanted = (provider or "").strip().casefold()
        found = [
            key
            for key, name in names.items()
            if wanted in ("", name.casefold()) or (len(wanted) >= 8 and key.startswith(wanted))
        ]
        if len(found) != 1:
            raise InputError(f"name one of the policy's providers: {', '.join(names.values())}")
        return found[0]

    def offers(self, provider: str | None = None) -> list[KeptOffer]:
        """Those that have come from this provider, the oldest first."""
        return kept_offers(self._home, self._policy, self.provider_key(provider))

    def order_traffic(
        self, every: timedelta | None, provider: str | None = None, **options: int | float
    ) -> None:
        """Has `watch` ask for an audit of traffic at this interval, or with None stop doing so.

        Without a `provider` it holds for all. `options` go to `request_traffic`.
        """
        if every is not None and every < _SHORTEST_INTERVAL:
            raise InputError("a standing request repeats at most once an hour")
        key = self.provider_key(provider) if provider else ""
        self._ledger.set_order(key, StandingOrder(every=every, options=options))

    def withdraw(self, request: str, why: str = "") -> Path:
        """Takes back an unanswered request, or settles an undecided one. Returns the notice."""
        standing = self._standing(Path(request).stem)
        if standing.reports and standing.state not in ("incomplete", "overdue", "conflict"):
            raise InputError(f"{standing.request} is {standing.state}, which cannot be withdrawn")
        if "suspect" in standing.results:
            raise InputError(f"{standing.request} has a finding, which only a re-audit closes")
        notice = Notice(request_digest=standing.digest, why=why[:REASON_CHARACTERS])
        signed = sign(notice, self._identity.signing_key)
        path = self._home / "notices" / f"withdrawn-{standing.request}.json"
        write_atomically(path, signed.to_file())
        self._ledger.add_notice(standing.digest, "withdrawn", notice.why)
        self.mail.forget(standing.provider, standing.digest)
        self.mail.send(standing.provider, "notice", signed)
        return path

    def accept_decline(self, signed: Signed) -> None:
        """Enters a provider's notice that it will not answer a request."""
        notice = signed.verify(Notice, self._policy.names("provider"))
        standing = self._standing(notice.request_digest)
        if standing.provider != signed.signer:
            raise VerificationError("only the provider that was asked can decline a request")
        self._ledger.add_notice(standing.digest, "declined", notice.why)
        self.mail.forget(standing.provider, standing.digest)

    def _store(self, letter: Letter) -> None:
        match letter.kind:
            case "offer":
                keep_offer(self._home, self._policy, letter.document)
            case "notice":
                self.accept_decline(letter.document)
            case "disclosure":
                logger.info("kept %s", keep_disclosure(letter.document, self._home, self._policy))
            case "request":
                raise InputError("an auditor takes no request")
            case _:
                assert_never(letter.kind)

    def _standing(self, name: str) -> Standing:
        for each in self._ledger.standings(datetime.now(UTC)):
            if name in (each.request, each.digest):
                return each
        raise InputError(f"the ledger has no request {name}; `sentinel auditor status` lists them")
