"""Reads the decrypted stream, and reduces each log to its features as it comes."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from enclave.audit.calibration import prompt_group
from enclave.detectors.base import Detector, Floats
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.report import UncheckedReason
from sentinel_core.documents.request import Request
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS, MIB
from sentinel_core.logs.log import Array, Extent, LogDigest, read_condition, read_tensor
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import SALT_BYTES, commitment
from sentinel_core.v1 import log_pb2

# A larger tensor is let go before the next one is read.
_OVERLAP_BYTES = 2 * MIB
_OMISSIONS: dict[int, UncheckedReason] = {
    log_pb2.OMISSION_OMITTED: "omitted",
    log_pb2.OMISSION_NO_BASELINE_FITS: "no_baseline_fits",
}


@dataclass(frozen=True, repr=False)
class Absent:
    commitment: str
    reason: UncheckedReason


@dataclass(frozen=True, repr=False)
class Measured:
    commitment: str
    log_digest: str
    target: int
    group: bytes
    features: Floats


_Pending = Callable[[], Absent | Measured]


def read_preamble(reader: Reader, request: Request) -> log_pb2.Preamble:
    preamble = reader.message(log_pb2.Preamble)
    most = request.samples or LIMITS.samples
    if preamble.samples > most:
        raise InputError(
            f"the stream announces {preamble.samples} samples; the request allows {most}"
        )
    if len(preamble.baseline_salt) != SALT_BYTES:
        raise InputError(f"the baseline's salt must be {SALT_BYTES} bytes")
    if any(size > LIMITS.baseline_bytes for size in preamble.baseline_sizes):
        raise InputError(f"a baseline is over the limit of {LIMITS.baseline_bytes} bytes")
    if preamble.earlier_size > LIMITS.parcel_bytes:
        raise InputError(f"the earlier report is over the limit of {LIMITS.parcel_bytes} bytes")
    return preamble


def read_samples(
    reader: Reader, count: int, request: Request, detectors: Sequence[Detector]
) -> Iterator[Absent | Measured]:
    """Ends without an error only if the whole stream is authentic."""
    if request.trials and count != len(request.trials):
        raise InputError(f"the stream announces {count} of the {len(request.trials)} samples")
    with ThreadPoolExecutor(1) as hasher:
        intake = _Intake(reader, request, detectors, hasher)
        # Each result is completed only after the next log has been read, while its own is hashed.
        complete: _Pending | None = None
        for following in map(intake.sample, range(count)):
            if complete:
                yield complete()
            complete = following
        if complete:
            yield complete()
    reader.finish()


class _Intake:
    """`hasher` has one thread, so it keeps the order."""

    def __init__(
        self, reader: Reader, request: Request, detectors: Sequence[Detector], hasher: Executor
    ) -> None:
        self._reader, self._request, self._detectors = reader, request, detectors
        self._hasher = hasher
        self._hashed = hasher.submit(lambda: None)
        self._last_bytes = 0

    def sample(self, index: int) -> _Pending:
        header, request = self._reader.message(log_pb2.SampleHeader), self._request
        seed = header.seed if header.HasField("seed") else None
        if len(header.salt) != SALT_BYTES:
            raise InputError(f"sample {index} has no salt, or the log before it does not fit")
        if request.trials:
            trial = request.trials[index]
            if (header.prompt, seed) != (trial.prompt_bytes(), trial.seed):
                raise InputError(f"sample {index} is not the prompt and seed that were requested")
        committed = commitment(header.salt, header.prompt, seed)
        if header.omission in _OMISSIONS:
            return partial(Absent, committed, _OMISSIONS[header.omission])
        if not header.HasField("target") or header.target >= len(self._detectors):
            raise InputError(f"sample {index} names no profile of this request")

        target, detector = header.target, self._detectors[header.target]
        profile, extent = request.targets[target].profile, detector.extent
        condition, digest = read_condition(header.condition, extent), LogDigest(header.salt)
        tensors = (self._tensor(profile, extent, digest) for _ in range(1 + extent.sample))
        features = measure(detector, tensors, condition)
        group = prompt_group(header.prompt, features)
        hashed = self._hashed

        def complete() -> Measured:
            hashed.result()
            return Measured(committed, digest.finish(condition), target, group, features)

        return complete

    def _tensor(self, profile: Profile, extent: Extent, digest: LogDigest) -> Array:
        if self._last_bytes > _OVERLAP_BYTES:
            self._hashed.result()
        tensor = read_tensor(self._reader, profile, extent)
        self._hashed, self._last_bytes = self._hasher.submit(digest.add, tensor), tensor.nbytes
        return tensor


def measure(detector: Detector, tensors: Iterator[Array], condition: Array | None) -> Floats:
    # Callers deal with features that are not finite. A warning would tell the host of them.
    with np.errstate(all="ignore"):
        return detector.reduce(tensors, condition)
