"""The detectors by name, what is true of each, and the settings that a request gives one."""

from dataclasses import dataclass
from typing import Annotated, Literal

import msgspec

from sentinel_core.documents.model import Parent
from sentinel_core.encoding import Hex256, Record

DetectorName = Literal["parent", "tiles", "tnc"]
# What a calibration plants in its held-out logs, to measure what the baseline can see.
Departure = Literal["patch", "other_picture", "other_style", "late_patch"]
# The most that a confirmation may accuse a clean model, per audit, by its calibration's tails.
FALSE_ACCUSATION_BOUND = 0.002
DEFAULT_DETECTOR: DetectorName = "tiles"
DEFAULT_FALSE_ALARM_RATE = 0.01
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
DEFAULT_ENCODER_DIGEST = "9ed929df4d56751d2412631dbf18ecbd15c4011746af395f848181fafc5e4acb"


@dataclass(frozen=True, kw_only=True)
class DetectorTraits:
    """What code outside a detector needs to know about it.

    The revision rises whenever features, parameters or a confirmation's runs change meaning.
    """

    revision: int
    takes_settings: bool = True
    uses_encoder: bool = False
    uses_parent: bool = False
    can_confirm: bool = True


DETECTORS: dict[DetectorName, DetectorTraits] = {
    "parent": DetectorTraits(revision=1, uses_parent=True),
    "tiles": DetectorTraits(revision=2, uses_encoder=True),
    "tnc": DetectorTraits(revision=1, takes_settings=False, can_confirm=False),
}


def revisions() -> dict[str, int]:
    """Each detector's revision in this release."""
    return {name: traits.revision for name, traits in DETECTORS.items()}


class DetectorSettings(Record, frozen=True, kw_only=True):
    """A detector and how it is set. `tnc` is the paper's rule as published, and has no settings.

    `short` looks at the first few steps only. `encoder` is the digest of the prompt encoder
    that makes each log's condition. Documents of format 1 name no revision, and mean the first.
    """

    name: DetectorName
    revision: Annotated[int, msgspec.Meta(ge=1)] = 1
    false_alarm_rate: Annotated[float, msgspec.Meta(ge=0.001, le=0.2)] = DEFAULT_FALSE_ALARM_RATE
    short: bool = False
    encoder: Hex256 | None = None
    parent: Parent | None = None

    @property
    def traits(self) -> DetectorTraits:
        return DETECTORS[self.name]

    @property
    def has_own_encoder(self) -> bool:
        """Whether the provider chose the encoder, which could then excuse a trigger's images."""
        return self.encoder not in (None, DEFAULT_ENCODER_DIGEST)

    def __post_init__(self) -> None:
        rest = (self.false_alarm_rate, self.short, self.encoder)
        if not self.traits.takes_settings and rest != (DEFAULT_FALSE_ALARM_RATE, False, None):
            raise ValueError(f"the detector {self.name} takes no settings")
        if self.traits.uses_parent != (self.parent is not None):
            raise ValueError(
                "the detector parent needs a parent in the offer, and no other takes one"
            )
