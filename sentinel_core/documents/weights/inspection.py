"""What an `inspect` request asks for, and the random choices that follow from its nonce.

The model digest and the audit's log digests are fixed before the auditor draws the nonce, so the
provider can neither foresee these choices nor draw them again.
"""

import hmac
from collections.abc import Iterable
from typing import Annotated

import msgspec

from sentinel_core.documents.weights.scan import ScanSettings
from sentinel_core.encoding import Count, Hex256, Record
from sentinel_core.limits import LIMITS
from sentinel_core.logs.profile import Dtype, Profile

DEFAULT_REPLAY_SAMPLES = 128
_DEFAULT_CHECKS = 768
# Of the 31 steps that a usual run logs, no six in a row then go unchecked.
_LEAST_DEFAULT_STEPS = 6


def default_steps(drawn: int) -> int:
    """What a small audit saves in logs goes into more steps of each."""
    return max(_LEAST_DEFAULT_STEPS, _DEFAULT_CHECKS // max(1, drawn))


class ReplayOrder(Record, frozen=True, kw_only=True, omit_defaults=True):
    """Names a report by its request and its result, which every copy of it has in common.

    The trials at the positions `named` are replayed besides the `samples` that the nonce draws.
    With `autocast`, the auditor allows for a precision that is coarser than the offered one.
    """

    request_digest: Hex256
    result_digest: Hex256
    samples: Annotated[int, msgspec.Meta(ge=1, le=LIMITS.replay_samples)]
    steps: Annotated[int, msgspec.Meta(ge=2, le=LIMITS.calls)]
    named: Annotated[tuple[Count, ...], msgspec.Meta(max_length=LIMITS.replay_samples)] = ()
    autocast: Dtype | None = None


class InspectionOrder(Record, frozen=True, kw_only=True):
    """`profile` pins the scheduler of the scan, which is no part of the model digest.

    `repairs` names the inspection whose finding these weights are meant to be rid of.
    """

    nonce: Hex256
    profile: Profile
    scan: ScanSettings | None = None
    replay: ReplayOrder | None = None
    repairs: Hex256 | None = None

    def __post_init__(self) -> None:
        if not (self.scan or self.replay):
            raise ValueError("an inspection has a scan, a replay or both")
        if self.repairs and not self.scan:
            raise ValueError("only a scan can show that a repair works")
        if self.profile.sampler is None:
            raise ValueError("only a diffusers pipeline can be inspected; these logs were imported")

    def seed(self, purpose: str) -> int:
        """A seed for the enclave's own random numbers."""
        return int.from_bytes(self._random(purpose)[:4])

    def drawn_samples(self, positions: Iterable[int]) -> list[int]:
        """Those of the positions that the nonce draws, in order."""
        shuffled = sorted(positions, key=lambda each: self._random(f"sample {each}"))
        return sorted(shuffled[: self.replay.samples if self.replay else 0])

    def drawn_steps(self, position: int, calls: int) -> list[int]:
        """The first step decides most of an image, so it is always among them.

        The others are evenly spaced from a random offset. Each is as likely as in a free draw, and
        a run of forged steps cannot fall between two of them unless it is shorter than the gap.
        """
        later = calls - 1
        count = min(self.replay.steps - 1, later) if self.replay else 0
        offset = int.from_bytes(self._random(f"steps of {position}")) % max(1, later)
        return [0, *(1 + (offset + index * later) // count for index in range(count))]

    def _random(self, purpose: str) -> bytes:
        return hmac.digest(bytes.fromhex(self.nonce), purpose.encode(), "sha256")
