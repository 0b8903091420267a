"""One image's file in the spool: an encrypted header, and the tensors as segments."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import lru_cache, partial
from typing import BinaryIO

import numpy as np

from sentinel_core.client.inputs.trajectory_file import is_finite
from sentinel_core.crypto import cipher
from sentinel_core.crypto.stream import Part, Segment
from sentinel_core.encoding import decode, encode
from sentinel_core.errors import DamagedFileError, InputError
from sentinel_core.limits import KIB, MIB
from sentinel_core.logs.log import Extent, Log, numpy_dtype, read_log
from sentinel_core.logs.profile import Profile, Sampler, make_profile
from sentinel_core.v1 import log_pb2

_SEGMENT_BYTES = MIB
_READ_BYTES = 4 * KIB


@dataclass(frozen=True, repr=False)
class Label:
    """What is known of a log besides its tensors."""

    model_digest: str
    profile: Profile
    prompt: bytes
    seed: int | None


@dataclass(frozen=True, repr=False)
class Entry:
    """One image. `embeddings`, by fingerprint, are those that its prompt has in place of text."""

    label: Label
    log: Log
    embeddings: Mapping[str, bytes] = field(default_factory=dict)

    @property
    def size(self) -> int:
        """About the bytes that its file takes."""
        return len(self.label.prompt) + sum(each.nbytes for each in self.log.arrays())

    @classmethod
    def prompt_only(cls, label: Label, embeddings: Mapping[str, bytes] | None = None) -> "Entry":
        """An entry without a trajectory, which an audit runs again from its prompt."""
        profile = label.profile.head(0)
        nothing = np.empty((0, *profile.shape), numpy_dtype(profile.dtype))
        return cls(replace(label, profile=profile), Log(nothing, nothing), embeddings or {})

    def usable(self) -> "Entry":
        """Itself, or its prompt alone if no detector could score its trajectory."""
        if self.label.profile.has_window and all(map(is_finite, self.log.arrays())):
            return self
        return self.prompt_only(self.label, self.embeddings)


def profile_without_calls(
    prediction_type: str = "epsilon",
    shape: tuple[int, ...] = (1,),
    dtype: str = "float32",
    sampler: Sampler | None = None,
) -> Profile:
    """For a prompt-only entry. The defaults stand for what is not known."""
    return make_profile(
        prediction_type=prediction_type,
        timestep=[],
        alpha=[],
        sigma=[],
        shape=shape,
        dtype=dtype,
        sampler=sampler,
    )


def file_content(entry: Entry, key: bytes, context: bytes) -> list[bytes]:
    label, ciphertexts = entry.label, []
    header = log_pb2.SpoolHeader(
        prompt=label.prompt,
        seed=label.seed,
        model_digest=label.model_digest,
        profile=encode(label.profile),
        condition=entry.log.condition_bytes(),
    )
    for tensor, index in zip(entry.log.tensors(), (header.prediction, header.sample), strict=False):
        for segment in map(Segment.of, cipher.slices(tensor, _SEGMENT_BYTES)):
            index.add(key=segment.key, size=len(segment.ciphertext))
            ciphertexts.append(segment.ciphertext)
    encrypted = b"".join(cipher.encrypt(key, context, [header.SerializeToString()]))
    return [cipher.framed(log_pb2.SpoolStart(header=encrypted)), *ciphertexts]


class OpenEntry:
    """Reads only as much of the file as is asked for."""

    def __init__(
        self, file: BinaryIO, key: bytes, context: bytes, damaged: DamagedFileError
    ) -> None:
        self._file, self._damaged = file, damaged
        reader = cipher.Reader(iter(partial(file.read, _READ_BYTES), b""))
        try:
            start = reader.message(log_pb2.SpoolStart)
        except InputError:
            raise damaged from None
        self._start_bytes = len(cipher.framed(start))
        plaintext = b"".join(cipher.decrypt(key, context, [start.header], damaged))
        self._header = header = cipher.parse(log_pb2.SpoolHeader, plaintext)
        seed = header.seed if header.HasField("seed") else None
        self.label = Label(header.model_digest, _profile(header.profile), header.prompt, seed)
        self.condition = header.condition

    def parts(self, extent: Extent) -> list[Part]:
        """The extent's tensors, for sending. Damage inside a whole segment goes unnoticed here."""
        return list(self._parts(extent))

    def log(self, extent: Extent) -> Log:
        profile = self.label.profile
        extent = replace(extent, calls=min(extent.calls, profile.calls))
        pieces = map(self._opened, self._parts(extent))
        return read_log(cipher.Reader(pieces), profile, extent, self.condition)

    def _parts(self, extent: Extent) -> Iterator[Part]:
        offset = self._start_bytes
        for index in (self._header.prediction, self._header.sample)[: 1 + extent.sample]:
            frame_bytes = self.label.profile.frame_bytes
            wanted, held = extent.calls * frame_bytes, self.label.profile.calls * frame_bytes
            if len(index) * _SEGMENT_BYTES < wanted:
                raise self._damaged
            for start, stored in zip(range(0, wanted, _SEGMENT_BYTES), index, strict=False):
                segment = Segment(stored.key, os.pread(self._file.fileno(), stored.size, offset))
                offset += stored.size
                if len(segment.ciphertext) != stored.size:
                    raise self._damaged
                if min(start + _SEGMENT_BYTES, held) <= wanted:
                    yield segment
                else:
                    # Its key would open calls that the request does not need.
                    yield self._opened(segment)[: wanted - start]
            offset = self._start_bytes + sum(stored.size for stored in index)

    def _opened(self, part: Part) -> cipher.Bytes:
        return part.open(self._damaged) if isinstance(part, Segment) else part


@lru_cache(maxsize=256)
def _profile(data: bytes) -> Profile:
    return decode(data, Profile, "a profile in the spool")
