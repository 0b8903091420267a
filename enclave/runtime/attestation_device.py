"""Gramine's /dev/attestation: quotes, the enclave's own measurement, and the mounts' keys."""

import threading
from pathlib import Path

from sentinel_core.errors import SentinelError

MOUNT_KEY_BYTES = 16
_REPORT_DATA_IN_QUOTE = slice(368, 432)
_MRENCLAVE_IN_TARGET_INFO = slice(0, 32)
# Gramine has one buffer of report data for the whole process.
_ONE_WRITER = threading.Lock()


class AttestationDevice:
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def require_dcap(self) -> None:
        # The folder itself exists under gramine-direct too.
        try:
            kind = (self._folder / "attestation_type").read_bytes()
        except FileNotFoundError:
            kind = b""
        if kind != b"dcap":
            raise SentinelError(
                "this build has no quote, since it is not running in an SGX enclave with DCAP"
            )

    def measurement(self) -> str:
        """From the processor. The quote also holds it, but passes through the host."""
        return (self._folder / "my_target_info").read_bytes()[_MRENCLAVE_IN_TARGET_INFO].hex()

    def quote(self, report_data: bytes) -> bytes:
        try:
            with _ONE_WRITER:
                (self._folder / "user_report_data").write_bytes(report_data)
                quote = (self._folder / "quote").read_bytes()
        except OSError as error:
            raise SentinelError(
                f"the host gave no quote ({error.strerror}). Check that aesmd runs, and that it "
                "can get this machine's PCK certificate"
            ) from None
        if quote[_REPORT_DATA_IN_QUOTE] != report_data:
            raise SentinelError("the host gave a quote over other report data than was asked for")
        return quote

    def key(self, name: str) -> bytes:
        key = (self._folder / "keys" / name).read_bytes()
        if len(key) != MOUNT_KEY_BYTES:
            raise SentinelError(f"Gramine has no key {name}, so nothing could be sealed")
        return key

    def set_key(self, name: str, key: bytes) -> None:
        (self._folder / "keys" / name).write_bytes(key)
