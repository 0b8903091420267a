"""An enclave's proof that a signing key is its own."""

import hashlib
from typing import cast

from sentinel_core.encoding import Hex256, Record, decode

# Intel's signed certificates, revocation lists and TCB data, under dcap-qvl's field names.
Collateral = dict[str, str]


class SimulatedEvidence(Record, frozen=True, kw_only=True, tag="simulated"):
    """A bare claim, which anybody can make."""

    enclave_key: Hex256
    measurement: Hex256


class SgxEvidence(Record, frozen=True, kw_only=True, tag="sgx"):
    """A DCAP quote over the key, with all that is needed to verify it offline."""

    enclave_key: Hex256
    quote: bytes
    collateral: Collateral


Evidence = SimulatedEvidence | SgxEvidence


def decode_evidence(data: bytes) -> Evidence:
    return decode(data, cast(type[Evidence], Evidence), "the enclave's evidence")


def report_data(enclave_key: str) -> bytes:
    """The 64 bytes through which a quote vouches for a key."""
    return hashlib.sha512(b"sentinel/1 enclave key" + bytes.fromhex(enclave_key)).digest()
