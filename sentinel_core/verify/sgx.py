"""Checks an SGX enclave's quote against a policy."""

from datetime import datetime

from sentinel_core.documents.exchange.evidence import SgxEvidence, report_data
from sentinel_core.errors import VerificationError
from sentinel_core.verify.attestation import Attestation
from sentinel_core.verify.policy import Policy


def verify_sgx(evidence: SgxEvidence, policy: Policy, at: datetime) -> Attestation:
    """What the quote attests, if Intel's signatures hold at that time and the policy accepts it."""
    rules = policy.sgx
    if rules is None:
        raise VerificationError(
            "the enclave claims SGX hardware, and the policy accepts only simulation"
        )
    # Imported here, since it is slow to load and a simulation does not need it.
    from sentinel_core.verify.quotes import verify_quote

    quote = verify_quote(evidence.quote, evidence.collateral, at)
    if quote.tcb_status not in rules.tcb_statuses:
        raise VerificationError(
            f"the platform's TCB status is {quote.tcb_status} (advisories: "
            f"{', '.join(quote.advisories) or 'none'}), and the policy accepts only "
            f"{', '.join(rules.tcb_statuses)}"
        )
    if rules.platforms and quote.platform not in rules.platforms:
        raise VerificationError(f"the platform {quote.platform} is not in the policy")
    if quote.report_data != report_data(evidence.enclave_key):
        raise VerificationError("the quote's report data does not vouch for the enclave's key")
    return Attestation(
        enclave_key=evidence.enclave_key,
        measurement=quote.measurement,
        simulated=False,
        tcb_status=quote.tcb_status,
        advisories=quote.advisories,
        platform=quote.platform,
    )
