"""The part of a provider's policy that says which requests it answers."""

from typing import Annotated

import msgspec

from sentinel_core.documents.detectors import DEFAULT_FALSE_ALARM_RATE, DETECTORS, DetectorName
from sentinel_core.documents.kinds import KINDS, ReportKind
from sentinel_core.encoding import Hex256, Record

Positive = Annotated[int, msgspec.Meta(ge=1)]
_DEFAULT_KINDS: tuple[ReportKind, ...] = (
    *(kind for kind, traits in KINDS.items() if traits.allowed_by_default),
    "confirm",
)


class ConsentRules(Record, frozen=True, kw_only=True):
    """The limits on what a provider answers. Every answer tells the auditor a little."""

    kinds: tuple[ReportKind, ...] = _DEFAULT_KINDS
    max_samples: Positive = 10_000
    max_repeats: Positive = 3
    max_baselines: Positive = 1
    min_period_requests: Positive = 5
    # A provider agrees to the detector `parent` by offering a parent.
    detectors: tuple[DetectorName, ...] = tuple(
        name for name, traits in DETECTORS.items() if not traits.uses_parent
    )
    false_alarm_rates: tuple[float, ...] = (0.005, DEFAULT_FALSE_ALARM_RATE, 0.02, 0.05)
    # A replay of traffic puts users' prompts through a tokenizer in the inspection enclave, and
    # SGX does not hide from the host which memory that touches.
    replay_traffic: bool = False
    # Digests of the scan references that are accepted besides the shipped ones.
    references: tuple[Hex256, ...] = ()
