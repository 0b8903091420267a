"""Encryption under a shared key: Cobblestone, for streams and files of any size."""

import io
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar, cast

from cryptography.cobblestone import Cobblestone256Decryptor, Cobblestone256Encryptor
from cryptography.exceptions import InvalidTag
from google.protobuf import proto
from google.protobuf.message import DecodeError, Message

from sentinel_core.errors import InputError, SentinelError
from sentinel_core.limits import LIMITS

M = TypeVar("M", bound=Message)
Bytes = bytes | memoryview

KEY_BYTES = 32
LOGS = b"sentinel/1 logs"
OUTCOME = b"sentinel/1 outcome"


def slices(data: Bytes, size: int) -> Iterator[memoryview]:
    view = memoryview(data)
    return (view[start : start + size] for start in range(0, len(view), size))


def encrypt(key: bytes, context: bytes, parts: Iterable[Bytes]) -> Iterator[bytes]:
    """One message, in pieces of at most about `LIMITS.chunk_bytes`."""
    encryptor = Cobblestone256Encryptor(key, context)
    for part in parts:
        yield from filter(None, map(encryptor.update, slices(part, LIMITS.chunk_bytes)))
    yield encryptor.finalize()


def decrypt(
    key: bytes, context: bytes, pieces: Iterable[bytes], failure: SentinelError
) -> Iterator[bytes]:
    """Each piece is authentic, but only the end shows that none is missing."""
    decryptor = Cobblestone256Decryptor(key, context)
    try:
        for piece in pieces:
            yield decryptor.update(piece)
        yield decryptor.finalize()
    except InvalidTag:
        raise failure from None


def decrypt_into(
    key: bytes, context: bytes, ciphertext: bytes, buffer: memoryview, failure: SentinelError
) -> memoryview:
    """The whole message, at the start of a buffer as long as its ciphertext."""
    decryptor = Cobblestone256Decryptor(key, context)
    try:
        size = decryptor.update_into(ciphertext, buffer)
        last = decryptor.finalize()
    except InvalidTag:
        raise failure from None
    buffer[size : size + len(last)] = last
    return buffer[: size + len(last)]


def framed(message: Message) -> bytes:
    output = io.BytesIO()
    proto.serialize_length_prefixed(message, output)
    return output.getvalue()


def parse(kind: type[M], data: bytes) -> M:
    try:
        return kind.FromString(data)
    except DecodeError:
        raise InputError(f"the {kind.__name__} message is malformed") from None


class Reader:
    """Reads messages and raw bytes from decrypted pieces, holding no more than was asked for."""

    def __init__(self, pieces: Iterable[Bytes]) -> None:
        self._pieces = iter(pieces)
        self._rest = memoryview(b"")

    def take(self, size: int) -> bytes:
        if size <= len(self._rest):
            taken, self._rest = self._rest[:size], self._rest[size:]
            return bytes(taken)
        buffer = bytearray(size)
        self.fill(memoryview(buffer))
        return bytes(buffer)

    def borrow(self, size: int) -> memoryview | None:
        """The next bytes without a copy, if they happen to be one whole writable piece."""
        if self.at_end() or len(self._rest) != size or self._rest.readonly:
            return None
        piece, self._rest = self._rest, memoryview(b"")
        return piece

    def fill(self, buffer: memoryview) -> None:
        while len(buffer) > len(self._rest):
            buffer[: len(self._rest)], buffer = self._rest, buffer[len(self._rest) :]
            piece = next(self._pieces, None)
            if piece is None:
                raise InputError("the stream ends inside a log: it does not fit its profile")
            self._rest = memoryview(piece)
        buffer[:], self._rest = self._rest[: len(buffer)], self._rest[len(buffer) :]

    def message(self, kind: type[M]) -> M:
        try:
            return cast(M, proto.parse_length_prefixed(kind, cast(Any, self)))
        except (DecodeError, ValueError):
            raise InputError(
                f"expected a {kind.__name__}: it is malformed, or a log does not fit its profile"
            ) from None

    def read(self, size: int) -> bytes:
        """What protobuf calls, with a size that the sender chose."""
        if size > LIMITS.header_bytes:
            raise ValueError
        return self.take(size)

    def at_end(self) -> bool:
        if not self._rest:
            self._rest = memoryview(next(filter(None, self._pieces), b""))
        return not self._rest

    def finish(self) -> None:
        """Returns only if the whole message is authentic and has been read."""
        if not self.at_end():
            raise InputError(
                "the stream goes on after its last log: a log does not fit its profile"
            )
