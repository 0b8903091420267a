"""Every failure that the project reports on purpose.

Messages cross trust boundaries, so none may hold a private prompt, a log value or a statistic.
"""

from typing import Literal

# Why an enclave refused. Programs go by this, since the wording of a message may change.
RefusalCode = Literal[
    "bad_input", "not_verified", "broken_stream", "calibration", "no_room", "storage", "other"
]


class SentinelError(Exception):
    """The root of all the project's errors."""

    code: RefusalCode = "other"


class InputError(SentinelError):
    """A file, argument or message is malformed, or past a limit."""

    code: RefusalCode = "bad_input"


class VerificationError(SentinelError):
    """A signature, key, ciphertext or piece of evidence does not hold."""

    code: RefusalCode = "not_verified"


class BrokenStreamError(VerificationError):
    """An encrypted stream was cut, reordered or altered."""

    code: RefusalCode = "broken_stream"


class ConsentError(SentinelError):
    """The provider's policy does not allow this request."""


class CalibrationError(SentinelError):
    """These logs would make a baseline that cannot be trusted."""

    code: RefusalCode = "calibration"


class NoRoomError(SentinelError):
    """The appliance holds too much for this party to take more now."""

    code: RefusalCode = "no_room"


class DamagedFileError(SentinelError):
    """Stored data is there but cannot be read."""


class RefusedError(SentinelError):
    """The enclave declined. Only after `no_room` or `storage` can sending the same again help."""

    def __init__(self, message: str, code: RefusalCode = "other", proof: bytes = b"") -> None:
        super().__init__(message)
        self.code, self.proof = code, proof
        # Set by whoever has checked the proof: the refusal is the enclave's, and no report exists.
        self.is_proven = False


class TransportError(SentinelError):
    """The connection failed. Sending the same again is safe."""
