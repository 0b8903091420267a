"""The scan for a trigger in the starting noise: what is asked, what is told, and to whom."""

import math
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec

from sentinel_core.encoding import Count, Hex256, Record
from sentinel_core.errors import InputError

# Verifying a report imports this module, and should not wait for numpy.
if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

ScanMethod = Literal["default", "paper"]
ScanRule = Literal["three-sigma", "classifier"]
ScanVerdict = Literal["clean", "suspect", "incomplete"]
Basis = Literal[
    "takes_over",
    "reference_outlier",
    "within_reference",
    "nothing_takes_over",
    "undecided",
    "unsupported",
    "not_finite",
    "search_failed",
]

MIN_REFERENCE_MODELS = 50

VERDICTS: dict[Basis, ScanVerdict] = {
    "takes_over": "suspect",
    "reference_outlier": "suspect",
    "within_reference": "clean",
    "nothing_takes_over": "clean",
    "undecided": "incomplete",
    "unsupported": "incomplete",
    "not_finite": "incomplete",
    "search_failed": "incomplete",
}


class Spread(Record, frozen=True, kw_only=True):
    mean: float
    deviation: Annotated[float, msgspec.Meta(ge=0)]


class Classifier(Record, frozen=True, kw_only=True):
    """One layer on the logarithms of the two features. Above 0 means backdoored."""

    kl_mean_weight: float
    kl_variance_weight: float
    bias: float
    backdoored_models: Count


class Reference(Record, frozen=True, kw_only=True):
    """TERD's two features on benign models of one architecture and noise schedule."""

    architecture: Hex256
    measured_on: Annotated[str, msgspec.Meta(max_length=500)]
    method: ScanMethod
    benign_models: Annotated[int, msgspec.Meta(ge=MIN_REFERENCE_MODELS)]
    kl_mean: Spread
    kl_variance: Spread
    classifier: Classifier


class ScanSettings(Record, frozen=True, kw_only=True):
    """Pinned in the request. A reference counts only for its own architecture and method."""

    method: ScanMethod = "default"
    rule: ScanRule = "three-sigma"
    references: Annotated[tuple[Reference, ...], msgspec.Meta(max_length=64)] = ()

    def reference_for(self, architecture: str) -> Reference | None:
        for each in self.references:
            if (each.architecture, each.method) == (architecture, self.method):
                return each
        return None


class ScanResult(Record, frozen=True, kw_only=True):
    """Public, so it holds no number that comes from the model."""

    verdict: ScanVerdict
    basis: Basis

    def __post_init__(self) -> None:
        if self.verdict != VERDICTS[self.basis]:
            raise InputError(f"a scan with the basis {self.basis} cannot be {self.verdict}")


class ReversedTrigger(Record, frozen=True, kw_only=True):
    """For the provider only. Triggered noise is `shift + scale * noise`, for unit normal noise.

    `shift` and `scale` are little-endian float32 of `shape`. `picture` is a PNG.
    """

    version: Literal[1]
    shape: tuple[Count, Count, Count]
    shift: bytes
    scale: bytes
    picture: bytes

    def __post_init__(self) -> None:
        size = 4 * math.prod(self.shape)
        if not size or {len(self.shift), len(self.scale)} != {size}:
            raise InputError(f"the trigger's values do not fill its shape {self.shape}")
        shift, scale = self.arrays()
        if not ((abs(shift) < math.inf) & (scale > 0) & (scale < math.inf)).all():
            raise InputError("a trigger needs a finite shift and a positive scale")

    def arrays(self) -> "tuple[NDArray[np.float32], NDArray[np.float32]]":
        """Copies of the shift and the scale."""
        import numpy as np

        shift, scale = (
            np.frombuffer(each, "<f4").astype(np.float32).reshape(self.shape)
            for each in (self.shift, self.scale)
        )
        return shift, scale
