"""A party's secret key file and its public card."""

import secrets
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, Self

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from sentinel_core.crypto import hpke
from sentinel_core.encoding import Hex256, Record, decode, encode_for_people
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.files import PathLike, read_text, write_atomically

_DELIVERY = b"sentinel/2 delivery key "
Role = Literal["provider", "auditor"]
Name = Annotated[str, msgspec.Meta(min_length=1, max_length=200)]


class Card(Record, frozen=True, kw_only=True):
    """What a party hands over. Its Ed25519 public key is its name in every document.

    Letters are encrypted to its `delivery_key`, which that key has signed. Format 1 has none.
    """

    format: Literal["sentinel-card/1", "sentinel-card/2"] = "sentinel-card/2"
    role: Role
    name: Name
    key: Hex256
    delivery_key: bytes = b""
    delivery_signature: bytes = b""

    @classmethod
    def load(cls, path: PathLike) -> Self:
        card = decode(read_text(path), cls, f"{path} as a card")
        if card.delivery_key:
            try:
                key = Ed25519PublicKey.from_public_bytes(bytes.fromhex(card.key))
                key.verify(card.delivery_signature, _DELIVERY + card.delivery_key)
            except InvalidSignature:
                raise VerificationError(f"the card {path} was altered after it was made") from None
        return card

    def save(self, path: Path) -> None:
        write_atomically(path, [encode_for_people(self)])


class Identity(Record, frozen=True, kw_only=True, dict=True):
    """One secret, from which all of a party's keys derive."""

    format: Literal["sentinel-key/1"] = "sentinel-key/1"
    role: Role
    name: Name
    secret: Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]

    @classmethod
    def create(cls, home: PathLike, role: Role, name: str | None = None) -> Self:
        """Writes ROLE.key and ROLE.card into `home`."""
        path = Path(home, f"{role}.key")
        if path.exists():
            raise InputError(f"{path} exists. What it protects would be lost, so it is kept")
        fresh = cls(role=role, name=name or role, secret=secrets.token_bytes(32))
        content = encode_for_people(fresh)
        identity = decode(content, cls, "the name")
        identity.card.save(path.with_suffix(".card"))
        write_atomically(path, [content], private=True)
        return identity

    @classmethod
    def load(cls, home: PathLike, role: Role) -> Self:
        path = Path(home, f"{role}.key")
        if not path.exists():
            raise InputError(f"there is no {path}; run `sentinel keygen {role}` or pass --home")
        if path.stat().st_mode & 0o077:
            raise InputError(f"other users can open {path}; run `chmod 600 {path}`")
        identity = decode(read_text(path), cls, f"{path} as a key")
        if identity.role != role:
            raise InputError(f"{path} holds the key of the role {identity.role}, not {role}")
        return identity

    def derive(self, purpose: str, length: int = 32) -> bytes:
        return HKDF(SHA256(), length, None, f"sentinel/1 {purpose}".encode()).derive(self.secret)

    @property
    def signing_key(self) -> Ed25519PrivateKey:
        return Ed25519PrivateKey.from_private_bytes(self.derive("signing"))

    @property
    def delivery_key(self) -> hpke.UnwrappingKey:
        """What reports and letters for this party are encrypted to."""
        return hpke.UnwrappingKey(self.derive("delivery", hpke.SEED_BYTES))

    @cached_property
    def card(self) -> Card:
        public = self.delivery_key.public
        return Card(
            role=self.role,
            name=self.name,
            key=public_key(self.signing_key),
            delivery_key=public,
            delivery_signature=self.signing_key.sign(_DELIVERY + public),
        )

    def __repr__(self) -> str:
        return f"Identity(role={self.role!r}, name={self.name!r})"

    def __rich_repr__(self) -> list[tuple[str, str]]:
        return [("role", self.role), ("name", self.name)]


def public_key(key: Ed25519PrivateKey) -> str:
    return key.public_key().public_bytes_raw().hex()
