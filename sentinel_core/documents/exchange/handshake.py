"""The short signed statements that open a stream."""

import hmac

from sentinel_core.documents.signing import Document
from sentinel_core.encoding import Hex256, Time

NONCE_BYTES = 32


class Invitation(Document, frozen=True, kw_only=True):
    """By the enclave: this HPKE key is mine, and was made for the stream with this nonce."""

    NAME = "invitation"

    nonce: bytes
    exchange_key: bytes


class Consent(Document, frozen=True, kw_only=True):
    """By the provider: what arrives under this stream key is my answer to this request.

    The invitation's digest ties it to one stream, so a recording is of no use. In a
    confirmation, `follows` is the digest of the report whose flags are to be examined. The
    `time` tells which of several attempts at one request the provider has kept: the last.
    """

    NAME = "consent"
    VERSION = 2

    enclave_key: Hex256
    invitation_digest: Hex256
    request_digest: Hex256
    stream_key_digest: Hex256
    follows: Hex256 | None = None
    time: Time | None = None


class Claim(Document, frozen=True, kw_only=True):
    """By the auditor: hand me my reports, and drop these, which I have stored."""

    NAME = "claim"

    nonce: bytes
    stored: tuple[Hex256, ...] = ()


def refusal_proof(stream_key: bytes, code: str) -> bytes:
    """Shows a provider that the enclave itself refused its stream, and made no report from it."""
    return hmac.digest(stream_key, f"sentinel/2 refusal {code}".encode(), "sha256")
