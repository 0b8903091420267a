"""Checks an enclave's evidence against a policy."""

from datetime import datetime
from typing import assert_never

from sentinel_core.documents.exchange.evidence import Evidence, SgxEvidence, SimulatedEvidence
from sentinel_core.verify.attestation import Attestation
from sentinel_core.verify.policy import EnclaveRole, Policy
from sentinel_core.verify.sgx import verify_sgx
from sentinel_core.verify.simulated import verify_simulated


def verify_evidence(
    evidence: Evidence, policy: Policy, at: datetime, role: EnclaveRole = "log"
) -> Attestation:
    """What the evidence attests, if the policy accepts it for this enclave at that time."""
    attestation = _attested(evidence, policy, at)
    policy.require_measurement(attestation.measurement, role, at)
    return attestation


def _attested(evidence: Evidence, policy: Policy, at: datetime) -> Attestation:
    """Each kind of evidence has its verifier here."""
    match evidence:
        case SgxEvidence():
            return verify_sgx(evidence, policy, at)
        case SimulatedEvidence():
            return verify_simulated(evidence, policy)
        case _:
            assert_never(evidence)
