"""A provider's disclosure: prompts that open a finding's commitments, and pictures of them."""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

import msgspec

from sentinel_core.documents.report import Audit
from sentinel_core.documents.request import MAX_SEED
from sentinel_core.documents.signing import ModelDocument
from sentinel_core.encoding import Hex256, Record, Time
from sentinel_core.limits import KIB, LIMITS, MIB
from sentinel_core.logs.prompt import (
    SALT_BYTES,
    SHORTENED,
    commitment,
    other_inputs,
    prompt_embeddings,
)


@dataclass(frozen=True)
class DisclosureLimits:
    """What one disclosure may hold. The largest that the others allow fits in `file_bytes`."""

    samples: int = 8
    pictures_per_sample: int = 3
    # In pixels. Pure noise of this size still fits in `picture_bytes`.
    picture_side: int = 320
    picture_bytes: int = 320 * KIB
    file_bytes: int = 16 * MIB


DISCLOSURE_LIMITS = DisclosureLimits()
_PNG_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# Bit depth, colour type, compression, filter and interlacing.
_PLAIN_RGB = bytes([8, 2, 0, 0, 0])


class Picture(Record, frozen=True, kw_only=True):
    """What the provider says that the model at fault draws from a prompt, on this seed."""

    seed: Annotated[int, msgspec.Meta(ge=0, le=MAX_SEED)]
    png: Annotated[bytes, msgspec.Meta(max_length=DISCLOSURE_LIMITS.picture_bytes)]

    def __post_init__(self) -> None:
        _require_plain_png(self.png)


class DisclosedSample(Record, frozen=True, kw_only=True):
    """What opens one commitment. `seed` is the request's, if that is known."""

    prompt: Annotated[bytes, msgspec.Meta(max_length=LIMITS.prompt_bytes)]
    seed: int | None
    # Of a fixed length, since HMAC takes a key that is padded with zeros for the same key.
    salt: Annotated[bytes, msgspec.Meta(min_length=SALT_BYTES, max_length=SALT_BYTES)]
    pictures: Annotated[
        tuple[Picture, ...], msgspec.Meta(max_length=DISCLOSURE_LIMITS.pictures_per_sample)
    ] = ()

    @property
    def commitment(self) -> str:
        return commitment(self.salt, self.prompt, self.seed)

    @property
    def fingerprinted_inputs(self) -> list[str]:
        """The names of its images and embeddings, of which a prompt holds only fingerprints."""
        names = {*other_inputs(self.prompt), *prompt_embeddings(self.prompt)}
        return sorted(names - {SHORTENED})


class Disclosure(ModelDocument, frozen=True, kw_only=True):
    """Samples of the finding that answered one request. The provider signs it, by its own clock."""

    NAME = "disclosure"

    request_digest: Hex256
    auditor: Hex256
    provider: Hex256
    # Whether the finding's report is.
    simulated: bool
    time: Time
    samples: Annotated[
        tuple[DisclosedSample, ...],
        msgspec.Meta(min_length=1, max_length=DISCLOSURE_LIMITS.samples),
    ]

    def __post_init__(self) -> None:
        if len({each.commitment for each in self.samples}) < len(self.samples):
            raise ValueError("a sample appears twice")


def disclosable(audit: Audit) -> dict[str, int]:
    """The position of each sample of a finding, by its commitment.

    Only a commitment names a sample to both parties, since a report on traffic is shuffled.
    """
    findings = audit.findings() if audit.verdict == "suspect" else []
    samples = ((at, audit.samples[at]) for at in findings)
    return {each.commitment: at for at, each in samples if each.confirmation != "dismissed"}


def _require_plain_png(png: bytes) -> None:
    """The reader's browser decodes it, so it may hold a bounded number of pixels and no more."""
    chunks = list(_chunks(png))
    kinds = [kind for kind, _ in chunks]
    if kinds != [b"IHDR", *[b"IDAT"] * (len(kinds) - 2), b"IEND"] or chunks[-1][1]:
        raise ValueError("a picture holds something else than pixels")
    header, side = chunks[0][1], DISCLOSURE_LIMITS.picture_side
    if header[8:] != _PLAIN_RGB:
        raise ValueError("a picture is not in 8-bit RGB without interlacing")
    width, height = struct.unpack_from(">II", header)
    if not (0 < width <= side and 0 < height <= side):
        raise ValueError(f"a picture's sides must be from 1 to {side} pixels")
    # Each row starts with one byte that names its filter.
    expected, inflater = height * (1 + 3 * width), zlib.decompressobj()
    try:
        rows = inflater.decompress(b"".join(data for _, data in chunks[1:-1]), expected + 1)
    except zlib.error:
        raise ValueError("a picture's pixels are damaged") from None
    if len(rows) != expected or not inflater.eof or inflater.unused_data:
        raise ValueError("a picture's pixels do not fit its size")


def _chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Each chunk's kind and data."""
    if not png.startswith(_PNG_SIGNATURE):
        raise ValueError("a picture is not a PNG")
    start = len(_PNG_SIGNATURE)
    while start < len(png):
        end = start + 8 + int.from_bytes(png[start : start + 4])
        body = png[start + 4 : end]
        if png[end : end + 4] != zlib.crc32(body).to_bytes(4):
            raise ValueError("a picture is damaged or cut short")
        yield body[:4], body[4:]
        start = end + 4
