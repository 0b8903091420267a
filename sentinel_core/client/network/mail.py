"""Sends and receives signed documents through the appliance's relay.

A letter waits in the home's `outbox` for as long as it matters. It is posted at once if the relay
answers, and again every day, since a relay may lose it. Readers must therefore take repeats.
"""

import hmac
import logging
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from sentinel_core.client.network.transport import GrpcTransport
from sentinel_core.crypto import cipher, hpke
from sentinel_core.documents.exchange.relay import Fetching, Letter, LetterKind, Posting
from sentinel_core.documents.identity import Card, Identity
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.encoding import Hex256, Record, Time, decode, encode, sha256
from sentinel_core.errors import (
    InputError,
    RefusedError,
    SentinelError,
    TransportError,
    VerificationError,
)
from sentinel_core.files import write_atomically
from sentinel_core.v1 import relay_pb2 as wire
from sentinel_core.verify.policy import Policy, card_path

logger = logging.getLogger("sentinel_core")
_REPOST = timedelta(days=1)
_KEPT = timedelta(days=7)
# A relay could otherwise feed a reader letters for ever.
_MOST_FETCHES = 100


class _Outgoing(Record, frozen=True, kw_only=True):
    format: Literal["sentinel-outgoing/1"] = "sentinel-outgoing/1"
    reader: Hex256
    letter: bytes
    until: Time
    posted: Time | None = None


class Mail:
    """One party's letters. `relay` is an address, or None for a party that passes files."""

    def __init__(self, home: Path, identity: Identity, policy: Policy, relay: str | None) -> None:
        self._home, self._identity, self._outbox = home, identity, home / "outbox"
        self._relay = GrpcTransport(relay, policy.tls, home) if relay else None

    def send(
        self, reader: str, kind: LetterKind, document: Signed, until: datetime | None = None
    ) -> bool:
        """Whether the relay has the letter now. Either way it is posted again `until` then."""
        path = card_path(self._home, reader)
        key = Card.load(path).delivery_key if self._relay and path.exists() else b""
        if not key:
            return False
        outgoing = _Outgoing(
            reader=reader,
            letter=hpke.wrap(encode(Letter(kind, document)), key, hpke.LETTER),
            until=until or datetime.now(UTC) + _KEPT,
        )
        write_atomically(path := self._path(reader, document.digest), [encode(outgoing)])
        try:
            self._post(path, outgoing)
        except SentinelError as error:
            logger.debug("the letter waits in the outbox: %s", error)
            return False
        return True

    def forget(self, reader: str, digest: str) -> None:
        """Stops sending the document with this digest."""
        self._path(reader, digest).unlink(missing_ok=True)

    def exchange(self, store: Callable[[Letter], None], *, quietly: bool = False) -> None:
        """Gives `store` the letters that wait at the relay, and posts those that wait here.

        A party that passes files may have no relay, so single commands do it `quietly`.
        """
        try:
            self._fetch(store)
            self._post_due()
        except SentinelError as error:
            if not quietly:
                raise
            logger.debug("no letters were exchanged: %s", error)

    def _post_due(self) -> None:
        now = datetime.now(UTC)
        for path in sorted(self._outbox.glob("*.json")) if self._relay else ():
            outgoing = decode(path.read_bytes(), _Outgoing, str(path))
            if now > outgoing.until and outgoing.posted:
                path.unlink()
            elif outgoing.posted is None or abs(now - outgoing.posted) >= _REPOST:
                try:
                    self._post(path, outgoing)
                except RefusedError as error:
                    # One reader's full box must not hold up the others' letters.
                    logger.warning("%s", error)

    def _fetch(self, store: Callable[[Letter], None]) -> None:
        """The relay is told to drop a letter only once it is stored."""
        if self._relay is None:
            return
        # Behind a proxy, that call has reached any one replica.
        letters, replicas = self._ask(self._relay, ())
        if letters and not replicas:
            self._empty(self._relay, store)
        for replica in replicas.values():
            try:
                self._empty(replica, store)
            except (TransportError, RefusedError) as error:
                logger.warning("further letters may wait on a replica: %s", error)

    def _empty(self, relay: GrpcTransport, store: Callable[[Letter], None]) -> None:
        key, stored = self._identity.delivery_key, tuple[str, ...]()
        for _ in range(_MOST_FETCHES):
            if not (letters := self._ask(relay, stored)[0]):
                return
            for letter in letters:
                try:
                    plain = key.unwrap(letter, hpke.LETTER, "it is damaged, or for another key")
                    store(decode(plain, Letter, "it"))
                except (InputError, VerificationError) as error:
                    logger.warning("a letter is dropped: %s", error)
            stored = tuple(map(sha256, letters))

    def _ask(
        self, relay: GrpcTransport, stored: tuple[str, ...]
    ) -> tuple[list[bytes], dict[str, GrpcTransport]]:
        fetching = encode(sign(Fetching(stored=stored), self._identity.signing_key))
        request = wire.FetchRequest(signed_fetching=fetching).SerializeToString()
        reply, replicas = relay.ask_relay("Fetch", request)
        return list(cipher.parse(wire.FetchResponse, reply).letters), replicas

    def _post(self, path: Path, outgoing: _Outgoing) -> None:
        assert self._relay
        posting = Posting(
            reader=outgoing.reader, slot=path.stem, letter_digest=sha256(outgoing.letter)
        )
        signed = encode(sign(posting, self._identity.signing_key))
        request = wire.PostRequest(signed_posting=signed, letter=outgoing.letter)
        self._relay.ask_relay("Post", request.SerializeToString())
        write_atomically(path, [encode(replace(outgoing, posted=datetime.now(UTC)))])

    def _path(self, reader: str, digest: str) -> Path:
        # Under a secret, so that the relay cannot test a guess at the document.
        slot = hmac.digest(self._identity.derive("slots"), f"{reader} {digest}".encode(), "sha256")
        return self._outbox / f"{slot.hex()}.json"
