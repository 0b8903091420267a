"""Reads the decrypted stream, and reduces each log to its features before reading the next."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import numpy as np

from enclave.calibration import prompt_group
from enclave.detectors.base import Detector, Floats
from sentinel_core.cipher import Reader
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS, MIB
from sentinel_core.log import Log, log_digest, read_log
from sentinel_core.prompt import SALT_BYTES, commitment
from sentinel_core.report import UncheckedReason
from sentinel_core.request import Request
from sentinel_core.v1 import log_pb2

# A larger log is let go before the next one is read.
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
        # Each result is completed only after the next log has been read, while its own is hashed.
        complete: Callable[[], Absent | Measured] | None = None
        for index in range(count):
            following = _read_sample(reader, index, request, detectors, hasher)
            if complete:
                yield complete()
            complete = following
        if complete:
            yield complete()
    reader.finish()


def _read_sample(
    reader: Reader, index: int, request: Request, detectors: Sequence[Detector], hasher: Executor
) -> Callable[[], Absent | Measured]:
    header = reader.message(log_pb2.SampleHeader)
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
    if not header.HasField("target") or header.target >= len(detectors):
        raise InputError(f"sample {index} names no profile of this request")

    target, detector = header.target, detectors[header.target]
    log = read_log(reader, request.targets[target].profile, detector.extent, header.condition)
    digest = hasher.submit(log_digest, header.salt, log)
    features = measure(detector, log)
    group = prompt_group(header.prompt, features)
    if log.prediction.nbytes > _OVERLAP_BYTES:
        digest.result()
    return lambda: Measured(committed, digest.result(), target, group, features)


def measure(detector: Detector, log: Log) -> Floats:
    # Callers deal with features that are not finite. A warning would tell the host of them.
    with np.errstate(all="ignore"):
        return detector.features(log)
