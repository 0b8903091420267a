"""Pads what the enclave releases, since the host would otherwise read a verdict from its size."""

from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.report import Audit, Result
from sentinel_core.encoding import encode
from sentinel_core.limits import KIB, LIMITS
from sentinel_core.v1 import enclave_pb2 as wire

# Room for a signed result, and for each of its samples at its longest, in base64.
_RESULT_BYTES, _SAMPLE_BYTES = 16 * KIB, 600


def padded_parcel(bundle: Bundle, result: Result) -> bytes:
    """The bundle as JSON, followed by spaces."""
    data = encode(bundle)
    return data.ljust(_size(len(data), bundle, result, lists=1 + bool(bundle.earlier)))


def padded_outcome(outcome: wire.Outcome, bundle: Bundle, result: Result) -> bytes:
    """The serialised outcome, with its padding filled in."""
    lists = 1 + bool(bundle.earlier) + bool(outcome.opening)
    size = _size(outcome.ByteSize() + KIB, bundle, result, lists)
    outcome.padding = bytes(size - outcome.ByteSize())
    # The padding's own header depends on its length.
    outcome.padding = outcome.padding[outcome.ByteSize() - size :]
    return outcome.SerializeToString()


def _size(actual: int, bundle: Bundle, result: Result, lists: int) -> int:
    """`lists` counts how often the samples are listed."""
    samples = len(result.samples) if isinstance(result, Audit) else 0
    known = sum(
        len(encode(each.request)) + len(encode(each.evidence))
        for each in filter(None, (bundle, bundle.earlier))
    )
    step = lists * (_RESULT_BYTES + samples * _SAMPLE_BYTES)
    size = actual + (known - actual) % step
    return max(actual, min(size, LIMITS.parcel_bytes - KIB))
