"""Encryption to a public key: HPKE with a post-quantum hybrid, since logs stay secret for long."""

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives import hpke
from cryptography.hazmat.primitives.asymmetric import mlkem, x25519

from sentinel_core.errors import InputError, VerificationError

SEED_BYTES = 96
_X25519_BYTES = 32
_SUITE = hpke.Suite(hpke.KEM.MLKEM768_X25519, hpke.KDF.HKDF_SHA256, hpke.AEAD.AES_256_GCM)

OPENING = b"sentinel/1 opening"
DELIVERY = b"sentinel/1 delivery"
LETTER = b"sentinel/2 letter"


class UnwrappingKey:
    def __init__(self, seed: bytes) -> None:
        lattice = mlkem.MLKEM768PrivateKey.from_seed_bytes(seed[:-_X25519_BYTES])
        curve = x25519.X25519PrivateKey.from_private_bytes(seed[-_X25519_BYTES:])
        self._key = hpke.MLKEM768X25519PrivateKey(lattice, curve)
        self.public = (
            lattice.public_key().public_bytes_raw() + curve.public_key().public_bytes_raw()
        )

    def unwrap(self, ciphertext: bytes, context: bytes, failure: str) -> bytes:
        try:
            return _SUITE.decrypt(ciphertext, self._key, context)
        except (InvalidTag, ValueError):
            raise VerificationError(failure) from None


def wrap(plaintext: bytes, public: bytes, context: bytes) -> bytes:
    try:
        key = hpke.MLKEM768X25519PublicKey(
            mlkem.MLKEM768PublicKey.from_public_bytes(public[:-_X25519_BYTES]),
            x25519.X25519PublicKey.from_public_bytes(public[-_X25519_BYTES:]),
        )
        return _SUITE.encrypt(plaintext, key, context)
    except ValueError:
        raise InputError("the encryption key is not a valid MLKEM768-X25519 key") from None
