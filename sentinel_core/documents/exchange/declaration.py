"""What a provider states at the start of a stream of logs. It is the provider's word."""

from typing import Annotated

import msgspec

from sentinel_core.documents.request import Period, Target
from sentinel_core.encoding import Count, Record
from sentinel_core.limits import LIMITS

TriggerWords = Annotated[
    tuple[Annotated[str, msgspec.Meta(min_length=1, max_length=200)], ...],
    msgspec.Meta(max_length=LIMITS.trigger_words),
]


class Traffic(Record, frozen=True, kw_only=True):
    """A period's traffic, in images: `served` in all, and `logged` or lost by capture.

    `trajectories` of those were kept with more than their prompt. `rate` is the lowest chance with
    which a request was logged, and in the `idle` periods nothing was capturing.
    """

    served: Count
    logged: Count
    trajectories: Count | None = None
    rate: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1
    idle: Annotated[tuple[Period, ...], msgspec.Meta(max_length=LIMITS.idle_periods)] = ()


class Addition(Record, frozen=True, kw_only=True):
    """A model that turned up in traffic, and whose calibration comes before the audit's logs."""

    target: Target
    samples: Annotated[int, msgspec.Meta(ge=1, le=LIMITS.calibration_samples)]
    trigger_words: TriggerWords = ()


class Declaration(Record, frozen=True, kw_only=True):
    """The provider's release by its detectors' `revisions`, and what the request needs to know.

    `trigger_words` are the honest ones of a model that is being calibrated.
    """

    revisions: dict[str, int] = msgspec.field(default_factory=dict)
    trigger_words: TriggerWords = ()
    # The same in all of a provider's streams.
    word_salt: bytes = b""
    traffic: Traffic | None = None
    additions: Annotated[tuple[Addition, ...], msgspec.Meta(max_length=LIMITS.targets)] = ()
