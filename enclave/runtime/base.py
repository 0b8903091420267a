"""What differs between the places where the enclave runs: evidence and sealing."""

from collections.abc import Callable
from dataclasses import dataclass

from enclave.storage import Outbox, SealedBaselines
from sentinel_core.documents.evidence import Evidence, SimulatedEvidence


@dataclass(frozen=True, kw_only=True)
class Runtime:
    measurement: str
    attest: Callable[[str], Evidence]
    baselines: SealedBaselines
    outbox: Outbox


def claiming(measurement: str) -> Callable[[str], Evidence]:
    return lambda key: SimulatedEvidence(enclave_key=key, measurement=measurement)
