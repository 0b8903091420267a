"""What accepted evidence says about an enclave."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Attestation:
    """What accepted evidence says. Only hardware has a TCB status, advisories and a platform."""

    enclave_key: str
    measurement: str
    simulated: bool
    tcb_status: str | None = None
    advisories: tuple[str, ...] = ()
    platform: str | None = None
