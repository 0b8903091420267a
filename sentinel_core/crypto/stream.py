"""The provider's encrypted stream: one Cobblestone message, and the segments that it names.

A segment is a Cobblestone message of its own, under a random key that is used for nothing else.
The spool stores tensors in this form, so they are sent as they lie. Their keys travel inside the
one message, which thus fixes the content and the order of everything.
"""

import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
from cryptography.cobblestone import Cobblestone256Encryptor

from sentinel_core.crypto import cipher
from sentinel_core.errors import BrokenStreamError, InputError, SentinelError
from sentinel_core.limits import KIB
from sentinel_core.v1 import enclave_pb2 as wire

BROKEN = "the encrypted stream was cut, reordered or altered"
_SEGMENT = b"sentinel/1 segment"
_PLAIN_BYTES = 256 * KIB
_LEAST_FRAME_BYTES = 768 * KIB
# Cobblestone has no flush, but it holds back less than this.
_FLUSH_BYTES = 16 * KIB
_PADDING_OVERHEAD = len(cipher.framed(wire.StreamPart(padding=bytes(_FLUSH_BYTES)))) - _FLUSH_BYTES
_LEAST_ROUNDED_BYTES = 1024 * KIB


@dataclass(frozen=True, repr=False)
class Segment:
    key: bytes
    ciphertext: bytes

    @classmethod
    def of(cls, plaintext: cipher.Bytes) -> Self:
        key = secrets.token_bytes(cipher.KEY_BYTES)
        return cls(key, b"".join(cipher.encrypt(key, _SEGMENT, [plaintext])))

    def open(self, failure: SentinelError) -> memoryview:
        """In one writable piece, which an array can take over without a copy."""
        if len(self.key) != cipher.KEY_BYTES:
            raise failure
        # A bytearray would be filled with zeros first.
        buffer = np.empty(len(self.ciphertext), np.uint8).data
        return cipher.decrypt_into(self.key, _SEGMENT, self.ciphertext, buffer, failure)


Part = cipher.Bytes | Segment


def to_frames(
    key: bytes, parts: Iterable[Part], *, rounded: bool = False
) -> Iterator[wire.ExchangeRequest]:
    """Each frame holds the keys of its own segments, so the enclave has none to keep for later.

    Frames are padded, since their sizes would give away a prompt's length. A `rounded` stream is
    also filled up to a power of two.
    """
    encryptor = Cobblestone256Encryptor(key, cipher.LOGS)
    pending: list[bytes] = []
    frame, size, total = wire.ExchangeRequest(), 0, 0

    def flush() -> None:
        nonlocal total
        length = sum(map(len, pending)) + _PADDING_OVERHEAD
        padding = _FLUSH_BYTES + -length % _FLUSH_BYTES
        frame.chunk = encryptor.update(b"".join([*pending, _padding(padding)]))
        total += length + padding

    for part in _sliced(parts):
        if isinstance(part, Segment):
            pending.append(cipher.framed(wire.StreamPart(segment_key=part.key)))
            frame.segments.append(part.ciphertext)
            size += len(part.ciphertext)
        else:
            pending.append(cipher.framed(wire.StreamPart(plain=part)))
        size += len(pending[-1])
        if size >= _LEAST_FRAME_BYTES:
            flush()
            yield frame
            pending, frame, size = [], wire.ExchangeRequest(), 0
    flush()
    # Each further frame is longer than a flush, which the last one needs room for.
    whole = max(_LEAST_ROUNDED_BYTES, 1 << (total + _FLUSH_BYTES).bit_length())
    left = whole - total if rounded else 0
    while left:
        yield frame
        size = left if left <= _PLAIN_BYTES + _FLUSH_BYTES else _PLAIN_BYTES
        frame = wire.ExchangeRequest(chunk=encryptor.update(_padding(size - _PADDING_OVERHEAD)))
        left -= size
    frame.chunk += encryptor.finalize()
    yield frame


def _padding(size: int) -> bytes:
    return cipher.framed(wire.StreamPart(padding=bytes(size)))


def from_frames(key: bytes, frames: Iterable[wire.ExchangeRequest]) -> Iterator[cipher.Bytes]:
    """The plaintext. Each piece is authentic, but only the end shows that none is missing."""
    broken = BrokenStreamError(BROKEN)
    segments: deque[bytes] = deque()

    def chunks() -> Iterator[bytes]:
        for frame in frames:
            if not frame.HasField("chunk"):
                raise broken
            chunk = frame.chunk
            segments.extend(frame.segments)
            del frame
            yield chunk
            if segments:
                raise broken

    reader = cipher.Reader(cipher.decrypt(key, cipher.LOGS, chunks(), broken))
    # Every other limit counts content, so parts without any could go on for ever.
    padding_allowed = _LEAST_ROUNDED_BYTES + 2 * _FLUSH_BYTES
    while not reader.at_end():
        part = reader.message(wire.StreamPart)
        content: cipher.Bytes = part.plain
        if part.HasField("segment_key"):
            if not segments:
                raise broken
            content = Segment(part.segment_key, segments.popleft()).open(broken)
        padding_allowed += 2 * len(content) or -max(part.ByteSize(), _FLUSH_BYTES)
        if padding_allowed < 0:
            raise InputError("the stream holds more padding than content")
        yield content


def _sliced(parts: Iterable[Part]) -> Iterator[bytes | Segment]:
    for part in parts:
        if isinstance(part, Segment):
            yield part
        else:
            yield from map(bytes, cipher.slices(part, _PLAIN_BYTES))
