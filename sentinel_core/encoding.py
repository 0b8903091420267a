"""Strictly typed JSON, on which every document is built."""

import hashlib
from datetime import datetime
from typing import Annotated, TypeVar

import msgspec

from sentinel_core.errors import InputError

T = TypeVar("T")

Hex256 = Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{64}\Z")]
Count = Annotated[int, msgspec.Meta(ge=0, lt=2**53)]
Time = Annotated[datetime, msgspec.Meta(tz=True)]


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Unknown fields are refused: a misspelt or newer rule must never be ignored."""


def encode(value: object) -> bytes:
    return msgspec.json.encode(value, order="deterministic")


def encode_for_people(value: object) -> bytes:
    return msgspec.json.format(encode(value)) + b"\n"


def decode(data: bytes | str, kind: type[T], what: str) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise InputError(f"cannot read {what}: {error}") from None


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
