"""What accepted evidence says about an enclave."""

from dataclasses import dataclass

from sentinel_core.errors import VerificationError


@dataclass(frozen=True, kw_only=True)
class Attestation:
    """What accepted evidence says. Only hardware has a TCB status, advisories and a platform."""

    enclave_key: str
    measurement: str
    simulated: bool
    tcb_status: str | None = None
    advisories: tuple[str, ...] = ()
    platform: str | None = None


def require_measurement(measurement: str, accepted: tuple[str, ...]) -> None:
    if measurement not in accepted:
        raise VerificationError(f"the enclave's measurement {measurement} is not in the policy")
