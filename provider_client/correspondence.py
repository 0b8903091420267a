"""The provider's dealings with auditors apart from reports: offers, requests and notices."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import assert_never

from provider_client.ledger import ProviderLedger
from sentinel_core.client.network.mail import Mail
from sentinel_core.documents.disclosure import Disclosure
from sentinel_core.documents.exchange.relay import REASON_CHARACTERS, Letter, Notice
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.request import Offer, open_request
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.errors import InputError, SentinelError, VerificationError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.verify.policy import Policy

logger = logging.getLogger("provider_client")


class Correspondence:
    """Requests arrive in the home's `requests`, where files that came by hand may lie too."""

    def __init__(
        self, home: Path, identity: Identity, policy: Policy, ledger: ProviderLedger, mail: Mail
    ) -> None:
        self._home, self._identity, self._ledger = home, identity, ledger
        self._auditors = policy.names("auditor")
        self.mail = mail

    def exchange(self, *, quietly: bool = False) -> None:
        self.mail.exchange(self._store, quietly=quietly)

    def read_withdrawals(self) -> None:
        """Enters those that came as files."""
        for folder in (self._home, self._home / "requests"):
            for path in folder.glob("withdrawn-*.json"):
                with suppress(SentinelError):
                    self._accept_withdrawal(Signed.load(path))

    def send(self, file: PathLike) -> bool:
        """Sends an offer to each auditor, or a disclosure to its own. True if the relay has it."""
        signed, own = Signed.load(file), [self._identity.card.key]
        with suppress(VerificationError):
            return self.mail.send(signed.verify(Disclosure, own).auditor, "disclosure", signed)
        posted = [self._send_offer(signed, auditor) for auditor in self._auditors]
        return all(posted)

    def send_new_offers(self) -> None:
        """Sends offer.json and the home's `offers` to each auditor that has not had them."""
        sent = self._ledger.sent_offers()
        for path in (*self._home.glob("offer.json"), *self._home.glob("offers/*.json")):
            signed = Signed.load(path)
            for auditor in self._auditors:
                if (signed.digest, auditor) not in sent:
                    self._send_offer(signed, auditor)

    def decline(self, request: PathLike, why: str) -> tuple[Path, bool]:
        """Tells the auditor why it gets no answer. Returns the notice, and whether it is posted."""
        asked = Signed.load(request)
        opened = open_request(asked, self._auditors)
        if self._ledger.answer(asked.digest):
            raise InputError(f"{opened.name} has been answered, so it cannot be declined")
        notice = Notice(request_digest=asked.digest, why=why[:REASON_CHARACTERS])
        signed = sign(notice, self._identity.signing_key)
        path = self._home / "notices" / f"declined-{opened.name}.json"
        write_atomically(path, signed.to_file())
        posted = self.mail.send(opened.auditor, "notice", signed)
        self._ledger.add_notice(asked.digest, signed.signer)
        return path, posted

    def _send_offer(self, signed: Signed, auditor: str) -> bool:
        signed.verify(Offer, [self._identity.card.key])
        if posted := self.mail.send(auditor, "offer", signed):
            self._ledger.note_sent(signed.digest, auditor)
        return posted

    def _store(self, letter: Letter) -> None:
        match letter.kind:
            case "request":
                request = open_request(letter.document, self._auditors)
                if request.provider != self._identity.card.key:
                    raise InputError("the request is addressed to another provider")
                # The auditor chooses the name, and must not replace another request by it.
                name = f"{request.name}-{letter.document.digest[:8]}.json"
                write_atomically(self._home / "requests" / name, letter.document.to_file())
            case "notice":
                self._accept_withdrawal(letter.document)
            case "offer" | "disclosure":
                raise InputError(f"a provider takes no {letter.kind}")
            case _:
                assert_never(letter.kind)

    def _accept_withdrawal(self, signed: Signed) -> None:
        self._ledger.add_notice(signed.verify(Notice, self._auditors).request_digest, signed.signer)
