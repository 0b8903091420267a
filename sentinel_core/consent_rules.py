"""The part of a provider's policy that says which requests it answers."""

from typing import Annotated

import msgspec

from sentinel_core.encoding import Hex256, Record
from sentinel_core.request import DEFAULT_FALSE_ALARM_RATE, DetectorName, Kind

Positive = Annotated[int, msgspec.Meta(ge=1)]


class ConsentRules(Record, frozen=True, kw_only=True):
    kinds: tuple[Kind, ...] = ("calibrate", "challenge", "traffic", "confirm", "reaudit")
    max_samples: Positive = 10_000
    max_repeats: Positive = 3
    max_baselines: Positive = 1
    detectors: tuple[DetectorName, ...] = ("tiles", "tnc")
    false_alarm_rates: tuple[float, ...] = (0.005, DEFAULT_FALSE_ALARM_RATE, 0.02, 0.05)
    # Digests of the scan references that are accepted besides the shipped ones.
    references: tuple[Hex256, ...] = ()
