"""The enclave's side of both calls, as generators from frames to frames. No sockets here.

An exchange has these steps:
1. Greet the provider with the enclave's evidence and a key for this stream alone.
2. Admit the request, if its auditor and its provider have both signed it for this stream.
3. Do the work on the encrypted stream.
4. Store the auditor's copy of the report, and only then give the provider its own.
"""

import logging
import secrets
from collections.abc import Callable, Collection, Generator, Iterator
from typing import TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from enclave.padding import padded_outcome, padded_parcel
from enclave.runtime.base import Runtime
from enclave.work import Answered, Session, WorkFactory
from sentinel_core.crypto import cipher, hpke, stream
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.exchange.evidence import SimulatedEvidence
from sentinel_core.documents.exchange.handshake import (
    NONCE_BYTES,
    Claim,
    Consent,
    Invitation,
    refusal_proof,
)
from sentinel_core.documents.identity import public_key
from sentinel_core.documents.report import Report
from sentinel_core.documents.request import open_request
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.encoding import decode, encode, sha256
from sentinel_core.errors import InputError, SentinelError, VerificationError
from sentinel_core.v1 import enclave_pb2 as wire

logger = logging.getLogger("enclave")
Reply = TypeVar("Reply", wire.ExchangeResponse, wire.CollectResponse)
Replies = Generator[Reply, None, None]
# Is told the key of the party that a stream has proved to be from.
OnTenant = Callable[[str], None]


class Enclave:
    """Serves the parties whose keys are `admitted`. The host picks them, so that proves nothing."""

    def __init__(self, runtime: Runtime, admitted: Collection[str], work: WorkFactory) -> None:
        self._runtime = runtime
        self._work = work
        self._admitted = frozenset(admitted)
        self._key = Ed25519PrivateKey.generate()
        self.evidence = runtime.attest(public_key(self._key))

    def admit(self, keys: Collection[str]) -> None:
        """From now on, serves the parties with these keys and no others."""
        self._admitted = frozenset(keys)

    @property
    def simulated(self) -> bool:
        return isinstance(self.evidence, SimulatedEvidence)

    def exchange(
        self, frames: Iterator[wire.ExchangeRequest], on_tenant: OnTenant = lambda _: None
    ) -> Replies[wire.ExchangeResponse]:
        return _ending_in_refusal(self._exchange(frames, on_tenant), wire.ExchangeResponse)

    def collect(
        self, frames: Iterator[wire.CollectRequest], on_tenant: OnTenant = lambda _: None
    ) -> Replies[wire.CollectResponse]:
        return _ending_in_refusal(self._collect(frames, on_tenant), wire.CollectResponse)

    def _exchange(
        self, frames: Iterator[wire.ExchangeRequest], on_tenant: OnTenant
    ) -> Replies[wire.ExchangeResponse]:
        nonce = _content(next(frames, None), "hello")
        if len(nonce) != NONCE_BYTES:
            raise InputError(f"the nonce must be {NONCE_BYTES} bytes")
        exchange_key = hpke.UnwrappingKey(secrets.token_bytes(hpke.SEED_BYTES))
        invitation = sign(Invitation(nonce=nonce, exchange_key=exchange_key.public), self._key)
        yield wire.ExchangeResponse(
            greeting=wire.Greeting(
                evidence=encode(self.evidence), signed_invitation=encode(invitation)
            )
        )

        frame = next(frames, None)
        if frame is None:
            # The provider only wanted to see the evidence, or did not accept it.
            return
        opening = exchange_key.unwrap(
            _content(frame, "opening"),
            hpke.OPENING,
            "the opening is not for this stream's key: it was replayed or altered",
        )
        session = self._admit(cipher.parse(wire.Opening, opening), invitation)
        on_tenant(session.request.provider)
        work = self._work(session, self._runtime)
        yield wire.ExchangeResponse(ready=work.ready)

        reader = cipher.Reader(stream.from_frames(session.stream_key, frames))
        try:
            answered = work.answer(reader)
        except SentinelError as error:
            # No report exists yet. The proof lets the provider not count these logs as used.
            proof = refusal_proof(session.stream_key, error.code)
            yield _refusal(error, wire.ExchangeResponse(refusal_proof=proof))
            return
        bundle = self._release(session, answered)
        outcome = wire.Outcome(
            bundle=encode(bundle), private=answered.private, opening=answered.opening
        )
        padded = padded_outcome(outcome, bundle, answered.result)
        pieces = cipher.encrypt(session.stream_key, cipher.OUTCOME, [padded])
        yield wire.ExchangeResponse(outcome=b"".join(pieces))

    def _admit(self, opening: wire.Opening, invitation: Signed) -> Session:
        signed_request = decode(opening.signed_request, Signed, "the request")
        signed_consent = decode(opening.signed_consent, Signed, "the consent")
        self._require_admitted(signed_request.signer, "auditor")
        self._require_admitted(signed_consent.signer, "provider")
        request = open_request(signed_request, self._admitted)
        consent = signed_consent.verify(Consent, [request.provider])
        if consent.request_digest != signed_request.digest:
            raise VerificationError("the request was swapped: the consent is for another one")
        expected = Consent(
            enclave_key=public_key(self._key),
            invitation_digest=invitation.digest,
            request_digest=signed_request.digest,
            stream_key_digest=sha256(opening.stream_key),
            follows=consent.follows,
            time=consent.time,
        )
        if consent != expected or len(opening.stream_key) != cipher.KEY_BYTES:
            raise VerificationError("the consent was given for another stream: it was replayed")
        if consent.follows and not request.traits.audits_logs:
            raise InputError(f"a {request.kind} request has no confirmation")
        # Fail now, not after the provider has sent everything.
        hpke.wrap(b"", request.delivery_key, hpke.DELIVERY)
        self._runtime.outbox.require_room(request.auditor, request.provider)
        return Session(opening.stream_key, request, signed_request, signed_consent, consent.follows)

    def _require_admitted(self, key: str, role: str) -> None:
        if key not in self._admitted:
            raise VerificationError(f"the operator has not admitted the {role}'s key {key[:16]}")

    def _release(self, session: Session, answered: Answered) -> Bundle:
        request, earlier = session.request, answered.earlier
        report = Report(
            model_digest=request.model_digest,
            kind="confirm" if earlier else request.kind,
            request_digest=session.signed_request.digest,
            consent_digest=session.signed_consent.digest,
            auditor=request.auditor,
            provider=request.provider,
            measurement=self._runtime.measurement,
            simulated=self.simulated,
            result=answered.result,
        )
        bundle = Bundle(
            report=sign(report, self._key),
            evidence=self.evidence,
            request=session.signed_request,
            consent=session.signed_consent,
            earlier=earlier,
        )
        # The auditor's copy is safe before the provider sees the verdict.
        padded = padded_parcel(bundle, answered.result)
        parcel = hpke.wrap(padded, request.delivery_key, hpke.DELIVERY)
        self._runtime.outbox.put(request.auditor, request.provider, parcel)
        logger.info("answered %s", request.name)
        return bundle

    def _collect(
        self, frames: Iterator[wire.CollectRequest], on_tenant: OnTenant
    ) -> Replies[wire.CollectResponse]:
        nonce = secrets.token_bytes(NONCE_BYTES)
        yield wire.CollectResponse(nonce=nonce)
        auditor, _ = self._claim(next(frames, None), nonce)
        on_tenant(auditor)
        for parcel in self._runtime.outbox.parcels(auditor):
            yield wire.CollectResponse(parcel=parcel)
        yield wire.CollectResponse(end=True)
        auditor, claim = self._claim(next(frames, None), nonce)
        self._runtime.outbox.drop(auditor, claim.stored)
        yield wire.CollectResponse(end=True)

    def _claim(self, frame: wire.CollectRequest | None, nonce: bytes) -> tuple[str, Claim]:
        if frame is None:
            raise InputError("the stream ended before the auditor's claim")
        signed = decode(frame.signed_claim, Signed, "the claim")
        self._require_admitted(signed.signer, "auditor")
        claim = signed.verify(Claim, self._admitted)
        if claim.nonce != nonce:
            raise VerificationError("the claim was made for another stream: it was replayed")
        return signed.signer, claim


def _content(frame: wire.ExchangeRequest | None, step: str) -> bytes:
    found = frame.WhichOneof("step") if frame else "the end of the stream"
    if found != step:
        raise InputError(f"expected {step}, but got {found}")
    content: bytes = getattr(frame, step)
    return content


def _refusal(error: SentinelError, reply: Reply) -> Reply:
    logger.warning("refused: %s", error)
    reply.refusal, reply.refusal_code = str(error), error.code
    return reply


def _ending_in_refusal(replies: Replies[Reply], reply: type[Reply]) -> Replies[Reply]:
    try:
        yield from replies
    except SentinelError as error:
        yield _refusal(error, reply())
    except OSError as error:
        logger.error("storage failed: %s", error.strerror)
        yield reply(refusal=f"its storage failed: {error.strerror}", refusal_code="storage")
    except Exception as error:
        # The message and the traceback of an unforeseen error may quote a log or a prompt.
        logger.error("internal error: %s", type(error).__name__)
        yield reply(refusal=f"internal error ({type(error).__name__})", refusal_code="other")
