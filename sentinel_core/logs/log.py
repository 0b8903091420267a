"""One image's log, and its raw bytes."""

from dataclasses import dataclass
from typing import Any, assert_never, cast

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from sentinel_core.crypto.cipher import Bytes, Reader
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS
from sentinel_core.logs.profile import Profile

Array = NDArray[Any]
# How many calls a `short` detector looks at.
SHORT_CALLS = 7


def numpy_dtype(name: str) -> np.dtype[Any]:
    if name != "bfloat16":
        return np.dtype(name)
    # It takes a second to load, and most logs never need it.
    import ml_dtypes

    return cast(np.dtype[Any], np.dtype(ml_dtypes.bfloat16))


@dataclass(frozen=True, repr=False)
class Log:
    """`prediction` and `sample` have one row per scheduler call."""

    prediction: Array
    sample: Array | None = None
    condition: Array | None = None

    def arrays(self) -> list[Array]:
        return [array for array in (self.prediction, self.sample) if array is not None]

    def tensors(self) -> list[Bytes]:
        return [_raw(array) for array in self.arrays()]

    def condition_bytes(self) -> bytes:
        return condition_bytes(self.condition)


@dataclass(frozen=True)
class Extent:
    """The part of a log that a detector needs. No more than this leaves the provider."""

    calls: int
    sample: bool = False
    condition: bool = False

    def cut(self, log: Log) -> Log:
        return Log(
            log.prediction[: self.calls],
            log.sample[: self.calls] if self.sample and log.sample is not None else None,
            log.condition if self.condition else None,
        )


def extent_of(detector: DetectorSettings, profile: Profile) -> Extent:
    """What this detector reads of a log under this profile."""
    match detector.name:
        case "parent" | "tnc":
            return Extent(profile.calls)
        case "tiles":
            calls = min(profile.calls, SHORT_CALLS) if detector.short else profile.calls
            return Extent(calls, sample=True, condition=True)
        case _:
            assert_never(detector.name)


class LogDigest:
    """Takes the predictions, and then any samples."""

    def __init__(self, salt: bytes) -> None:
        self._hash = blake3(key=salt)

    def add(self, tensor: Array) -> None:
        self._hash.update(_raw(tensor))

    def finish(self, condition: Array | None) -> str:
        return self._hash.update(condition_bytes(condition)).hexdigest()


def log_digest(salt: bytes, log: Log) -> str:
    """What a report says of a log, which has been cut to its detector's extent."""
    digest = LogDigest(salt)
    for tensor in log.arrays():
        digest.add(tensor)
    return digest.finish(log.condition)


def condition_bytes(condition: Array | None) -> bytes:
    return b"" if condition is None else condition.astype("<f4").tobytes()


def read_log(reader: Reader, profile: Profile, extent: Extent, condition: bytes) -> Log:
    values = read_condition(condition, extent)
    prediction = read_tensor(reader, profile, extent)
    return Log(prediction, read_tensor(reader, profile, extent) if extent.sample else None, values)


def read_condition(data: bytes, extent: Extent) -> Array | None:
    if len(data) % 4 or len(data) > 4 * LIMITS.condition_size:
        raise InputError(f"a condition must be at most {LIMITS.condition_size} float32 values")
    return np.frombuffer(data, "<f4") if data and extent.condition else None


def read_tensor(reader: Reader, profile: Profile, extent: Extent) -> Array:
    shape, dtype = (extent.calls, *profile.shape), numpy_dtype(profile.dtype)
    if piece := reader.borrow(extent.calls * profile.frame_bytes):
        return np.frombuffer(piece, dtype).reshape(shape)
    values = np.empty(shape, dtype)
    reader.fill(_raw(values))
    return values


def _raw(array: Array) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
