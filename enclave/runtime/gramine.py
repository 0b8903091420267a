"""The two runtimes under Gramine. The manifest mounts what is named here."""

from collections.abc import Callable
from pathlib import Path

from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from enclave.runtime.attestation_device import MOUNT_KEY_BYTES, AttestationDevice
from enclave.runtime.base import Runtime, claiming
from enclave.storage import Outbox, SealedBaselines
from sentinel_core.crypto.cipher import KEY_BYTES
from sentinel_core.documents.exchange.evidence import Evidence, SgxEvidence, report_data

DEVICE = Path("/dev/attestation")
STATE = Path("/state")
SEALING_KEY = "_sgx_mrenclave"
OUTBOX_KEY = "outbox"


def sgx_runtime(device: AttestationDevice, state: Path) -> Runtime:
    """Its evidence lacks collateral, which the host can look up only once it sees the quote."""
    device.require_dcap()

    def attest(key: str) -> SgxEvidence:
        return SgxEvidence(enclave_key=key, quote=device.quote(report_data(key)), collateral={})

    return _on_encrypted_mounts(device, state, device.measurement(), attest)


def direct_runtime(device: AttestationDevice, state: Path, measurement: str) -> Runtime:
    """Has no sealing key. Its stand-in is public, and like the real one changes with the build."""
    device.set_key(SEALING_KEY, bytes.fromhex(measurement)[:MOUNT_KEY_BYTES])
    return _on_encrypted_mounts(device, state, measurement, claiming(measurement))


def _on_encrypted_mounts(
    device: AttestationDevice, state: Path, measurement: str, attest: Callable[[str], Evidence]
) -> Runtime:
    # Parcels are already encrypted to their auditor and must outlive this build. A public key
    # allows that without opening a folder to the host through `sgx.allowed_files`.
    device.set_key(OUTBOX_KEY, bytes(MOUNT_KEY_BYTES))
    derivation = HKDF(SHA256(), KEY_BYTES, None, b"sentinel/1 sealing")
    sealing_key = derivation.derive(device.key(SEALING_KEY))
    return Runtime(
        measurement=measurement,
        attest=attest,
        baselines=SealedBaselines(state / "sealed" / measurement, sealing_key),
        outbox=Outbox(state / "outbox"),
    )
