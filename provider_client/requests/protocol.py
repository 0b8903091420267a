"""The provider's side of the exchange."""

import hmac
import secrets
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime

from sentinel_core.client.network.transport import Conversation, Transport
from sentinel_core.crypto import cipher, hpke, stream
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.exchange.evidence import decode_evidence
from sentinel_core.documents.exchange.handshake import (
    NONCE_BYTES,
    Consent,
    Invitation,
    refusal_proof,
)
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.encoding import decode, encode, sha256
from sentinel_core.errors import RefusedError, VerificationError
from sentinel_core.v1 import enclave_pb2 as wire
from sentinel_core.verify.evidence import verify_evidence
from sentinel_core.verify.policy import EnclaveRole, Policy
from sentinel_core.verify.report import VerifiedReport, accept_bundle

_Conversation = Conversation[wire.ExchangeRequest, wire.ExchangeResponse]
# Is told which release the enclave is and which baselines it lacks, and gives the plaintext.
Plaintext = Callable[[wire.Ready], Iterable[stream.Part]]


@dataclass(frozen=True)
class _Greeted:
    enclave_key: str
    exchange_key: bytes
    invitation_digest: str
    simulated: bool


def check_enclave(transport: Transport, policy: Policy, role: EnclaveRole = "log") -> None:
    """Finds out, before hours of generation, whether the enclave is up and acceptable."""
    with closing(Conversation(transport.exchange)) as conversation:
        _greet(conversation, policy, role)
        conversation.hang_up()


def exchange(
    transport: Transport,
    policy: Policy,
    identity: Identity,
    request: Signed,
    plaintext: Plaintext,
    follows: str | None = None,
    role: EnclaveRole = "log",
) -> tuple[VerifiedReport, bytes]:
    """Returns the report and what is for the provider alone: baselines or a trigger."""
    stream_key = secrets.token_bytes(cipher.KEY_BYTES)
    with closing(Conversation(transport.exchange)) as conversation:
        # Nothing but a nonce is sent until this has passed.
        greeted = _greet(conversation, policy, role)

        consent = Consent(
            enclave_key=greeted.enclave_key,
            invitation_digest=greeted.invitation_digest,
            request_digest=request.digest,
            stream_key_digest=sha256(stream_key),
            follows=follows,
            # The time between the two stages would show how much there was to examine.
            time=None if follows else datetime.now(UTC),
        )
        signed_consent = sign(consent, identity.signing_key)
        opening = wire.Opening(
            stream_key=stream_key,
            signed_request=encode(request),
            signed_consent=encode(signed_consent),
        )
        wrapped = hpke.wrap(opening.SerializeToString(), greeted.exchange_key, hpke.OPENING)
        conversation.send([wire.ExchangeRequest(opening=wrapped)])
        ready = conversation.receive("ready").ready

        parts = plaintext(ready)
        if greeted.simulated:
            parts = map(_under_new_key, parts)
        # A confirmation's length would tell the host how much its flags needed examining.
        conversation.send(stream.to_frames(stream_key, parts, rounded=follows is not None))
        conversation.end_sending()
        try:
            encrypted = conversation.receive("outcome").outcome
        except RefusedError as error:
            error.is_proven = hmac.compare_digest(
                error.proof, refusal_proof(stream_key, error.code)
            )
            raise

    altered = VerificationError("the enclave's answer was altered on its way")
    pieces = cipher.decrypt(stream_key, cipher.OUTCOME, [encrypted], altered)
    outcome = cipher.parse(wire.Outcome, b"".join(pieces))
    verified = accept_bundle(Bundle.parse(outcome.bundle, "the answer"), policy, identity)
    if verified.bundle.consent != signed_consent:
        raise VerificationError("the enclave's report is about another stream")
    return replace(verified, opening=outcome.opening), outcome.private


def _under_new_key(part: stream.Part) -> stream.Part:
    """A simulated enclave's host reads the stream, and must get no key to a file in the spool."""
    if not isinstance(part, stream.Segment):
        return part
    damaged = RefusedError("a log in the spool is damaged", "broken_stream")
    return stream.Segment.of(part.open(damaged))


def _greet(conversation: _Conversation, policy: Policy, role: EnclaveRole) -> _Greeted:
    nonce = secrets.token_bytes(NONCE_BYTES)
    conversation.send([wire.ExchangeRequest(hello=nonce)])
    greeting = conversation.receive("greeting").greeting
    evidence = decode_evidence(greeting.evidence)
    attestation = verify_evidence(evidence, policy, datetime.now(UTC), role)
    signed = decode(greeting.signed_invitation, Signed, "the enclave's invitation")
    invitation = signed.verify(Invitation, [attestation.enclave_key])
    if invitation.nonce != nonce:
        raise VerificationError("the enclave's greeting was made for another stream: a replay")
    return _Greeted(
        attestation.enclave_key, invitation.exchange_key, signed.digest, attestation.simulated
    )
