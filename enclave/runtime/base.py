"""What differs between the places where the enclave runs: evidence and sealing."""

from collections.abc import Callable
from dataclasses import dataclass

from enclave.storage import Outbox, SealedBaselines
from sentinel_core.documents.exchange.evidence import Evidence, SimulatedEvidence


@dataclass(frozen=True, kw_only=True)
class Runtime:
    """An enclave's measurement, its way to get evidence for a key, and its storage."""

    measurement: str
    attest: Callable[[str], Evidence]
    baselines: SealedBaselines
    outbox: Outbox


def claiming(measurement: str) -> Callable[[str], Evidence]:
    """A simulation's way to attest: a bare claim of this measurement."""
    return lambda key: SimulatedEvidence(enclave_key=key, measurement=measurement)
