"""Checks a simulated enclave's claim against a policy."""

from sentinel_core.documents.exchange.evidence import SimulatedEvidence
from sentinel_core.errors import VerificationError
from sentinel_core.verify.attestation import Attestation
from sentinel_core.verify.policy import Policy


def verify_simulated(evidence: SimulatedEvidence, policy: Policy) -> Attestation:
    """What the claim says, if the policy accepts simulation."""
    if policy.simulated is None:
        raise VerificationError(
            "the enclave is simulated, and the policy accepts only SGX hardware"
        )
    return Attestation(
        enclave_key=evidence.enclave_key, measurement=evidence.measurement, simulated=True
    )
