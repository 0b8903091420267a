"""Signed documents: in-toto statements in DSSE envelopes."""

from collections.abc import Collection
from typing import Annotated, ClassVar, Literal, Self, TypeVar

import msgspec
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from securesystemslib import dsse, exceptions
from securesystemslib.signer import CryptoSigner, Signature, SSlibKey

from sentinel_core.documents.identity import public_key
from sentinel_core.encoding import Hex256, Record, decode, encode, encode_for_people, sha256
from sentinel_core.errors import VerificationError
from sentinel_core.files import PathLike, read_text

PAYLOAD_TYPE = "application/vnd.in-toto+json"
STATEMENT_TYPE: Literal["https://in-toto.io/Statement/v1"] = "https://in-toto.io/Statement/v1"


class Subject(Record, frozen=True):
    """What an in-toto statement is about."""

    name: str
    digest: dict[str, str]


class Document(Record, frozen=True):
    """A statement's predicate. Its type is signed, so no document can pass as another."""

    NAME: ClassVar[str]
    # The version that this release writes. A later one only adds fields, so all earlier ones parse.
    VERSION: ClassVar[int] = 1

    @classmethod
    def predicate_type(cls, version: int | None = None) -> str:
        return f"urn:backdoor-sentinel:{cls.NAME}:v{version or cls.VERSION}"

    def subject(self) -> Subject:
        return Subject(self.NAME, {"sha256": sha256(encode(self))})


class ModelDocument(Document, frozen=True):
    """A document about one model."""

    model_digest: Hex256

    def subject(self) -> Subject:
        return Subject("model", {"blake3": self.model_digest})


D = TypeVar("D", bound=Document)


class _Statement(Record, frozen=True, rename="camel"):
    statement_type: Literal["https://in-toto.io/Statement/v1"] = msgspec.field(name="_type")
    subject: list[Subject]
    predicate_type: str
    predicate: msgspec.Raw


class _Signature(Record, frozen=True):
    keyid: Hex256
    sig: bytes


class Signed(Record, frozen=True, rename="camel"):
    """A DSSE envelope. The only way to its content is `verify`."""

    payload_type: str
    payload: bytes
    signatures: Annotated[tuple[_Signature, ...], msgspec.Meta(min_length=1, max_length=1)]

    @classmethod
    def load(cls, path: PathLike) -> Self:
        return decode(read_text(path), cls, f"{path} as a signed document")

    @property
    def digest(self) -> str:
        return sha256(self.payload)

    @property
    def signer(self) -> str:
        """The key that the envelope names. A mere claim until `verify` has passed."""
        return self.signatures[0].keyid

    def to_file(self) -> list[bytes]:
        return [encode_for_people(self)]

    def verify(self, kind: type[D], trusted_keys: Collection[str]) -> D:
        if self.signer not in trusted_keys:
            raise VerificationError(
                f"the {kind.NAME} is signed by key {self.signer[:16]}, which is not trusted "
                "here for that: it is the wrong file, or the policy lacks its signer"
            )
        if self.payload_type != PAYLOAD_TYPE:
            raise VerificationError(f"the {kind.NAME} is not an in-toto statement")
        signature = Signature(self.signer, self.signatures[0].sig.hex())
        envelope = dsse.Envelope(self.payload, self.payload_type, {self.signer: signature})
        try:
            envelope.verify([_verification_key(self.signer)], 1)
        except exceptions.Error:
            raise VerificationError(
                f"the {kind.NAME}'s signature does not match: it was altered after signing"
            ) from None
        statement = decode(self.payload, _Statement, f"the {kind.NAME}")
        if statement.predicate_type not in map(kind.predicate_type, range(1, kind.VERSION + 1)):
            raise VerificationError(
                f"expected a {kind.predicate_type()}, but got {statement.predicate_type[:80]!r}: "
                "it is the wrong file, or from a later release"
            )
        return decode(bytes(statement.predicate), kind, f"the {kind.NAME}")


def sign(document: Document, key: Ed25519PrivateKey) -> Signed:
    """The document in an envelope, signed with this key."""
    predicate = msgspec.Raw(encode(document))
    payload = encode(
        _Statement(STATEMENT_TYPE, [document.subject()], document.predicate_type(), predicate)
    )
    signer = CryptoSigner(key, _verification_key(public_key(key)))
    signature = dsse.Envelope(payload, PAYLOAD_TYPE, {}).sign(signer)
    return Signed(
        PAYLOAD_TYPE, payload, (_Signature(signature.keyid, bytes.fromhex(signature.signature)),)
    )


def _verification_key(key: str) -> SSlibKey:
    return SSlibKey(key, "ed25519", "ed25519", {"public": key})
