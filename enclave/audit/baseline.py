"""A baseline's bytes. They are immutable, and named by their hash."""

from dataclasses import dataclass
from typing import Literal, Self

import msgspec
import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from enclave.detectors.base import Parameters
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.documents.exchange.declaration import TriggerWords
from sentinel_core.documents.report import Sensitivity
from sentinel_core.documents.request import Request, Target
from sentinel_core.encoding import Count, Hex256, Record, decode, encode, sha256
from sentinel_core.errors import InputError, VerificationError

_HEADER = "__header__"
_COUNT_STEP = 25


class BaselineHeader(Record, frozen=True, kw_only=True):
    """What a baseline was made for, and what its calibration found."""

    format: Literal["sentinel-baseline/1", "sentinel-baseline/2"] = "sentinel-baseline/2"
    salt: bytes
    auditor: Hex256
    provider: Hex256
    model_digest: Hex256
    profile_digest: Hex256
    detector: DetectorSettings
    held_out: Count
    false_alarms: Count
    sensitivity: Sensitivity = msgspec.field(default_factory=dict)
    trigger_words: TriggerWords = ()
    word_digests: tuple[Hex256, ...] = ()
    from_traffic: bool = False

    @property
    def stated_held_out(self) -> int:
        """The count for reports. That of distinct private prompts could confirm a guess at one."""
        return self.held_out - self.held_out % _COUNT_STEP if self.from_traffic else self.held_out


@dataclass(frozen=True, repr=False)
class Baseline:
    """A detector's fitted parameters for one model and profile."""

    header: BaselineHeader
    parameters: Parameters

    def to_bytes(self) -> bytes:
        header = np.frombuffer(encode(self.header), np.uint8)
        arrays = {name: np.ascontiguousarray(value) for name, value in self.parameters.items()}
        return save({_HEADER: header, **arrays})

    @classmethod
    def from_bytes(cls, data: bytes, pinned_id: str) -> Self:
        if sha256(data) != pinned_id:
            raise VerificationError(f"this is not baseline {pinned_id[:16]}: its hash differs")
        try:
            arrays = load(data)
            header = arrays.pop(_HEADER).tobytes()
        except (SafetensorError, KeyError):
            raise InputError(f"{pinned_id[:16]} is not a baseline") from None
        return cls(decode(header, BaselineHeader, "the baseline"), arrays)

    def require_fit(self, request: Request, target: Target) -> None:
        header = self.header
        fits = {
            "auditor": header.auditor == request.auditor,
            "provider": header.provider == request.provider,
            "model": header.model_digest == request.model_of(target).digest,
            "profile": header.profile_digest == target.profile.digest,
            "detector setting": header.detector == target.detector,
        }
        for name, same in fits.items():
            if not same:
                raise InputError(f"the request pins a baseline that was made for another {name}")
