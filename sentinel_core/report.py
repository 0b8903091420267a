"""What the enclave releases. Nothing here may hold a score, a statistic or a private prompt."""

from typing import Literal

from sentinel_core.encoding import Count, Hex256, Record, encode, sha256
from sentinel_core.request import Kind
from sentinel_core.signing import ModelDocument

Verdict = Literal["clean", "suspect", "incomplete"]
Status = Literal["clean", "flagged", "unchecked"]
UncheckedReason = Literal["omitted", "invalid", "no_baseline_fits"]
Confirmation = Literal["awaited", "confirmed", "dismissed"]
CountOutcome = Literal["within_chance", "too_many_flags", "too_few_prompts", "drift"]
VerdictReason = Literal[
    "confirmed_flag",
    "too_many_flags",
    "low_coverage",
    "drift",
    "awaiting_confirmation",
    "too_few_prompts",
]


class Window(Record, frozen=True, kw_only=True):
    """The repair window, both ends included: from the start of sampling to the last violation."""

    first_step: Count
    last_step: Count
    first_timestep: float
    last_timestep: float


class SampleResult(Record, frozen=True, kw_only=True, omit_defaults=True):
    """A flagged sample has a `confirmation` wherever its detector and profile allow for one."""

    status: Status
    commitment: Hex256
    log_digest: Hex256 | None = None
    target: Count | None = None
    window: Window | None = None
    confirmation: Confirmation | None = None
    reason: UncheckedReason | None = None


class Calibration(Record, frozen=True, kw_only=True, tag="calibration"):
    """`false_alarms` of `held_out` distinct prompts were flagged by a fit that left them out."""

    baseline: Hex256
    samples: Count
    set_aside: Count
    held_out: Count
    false_alarms: Count


class CountTest(Record, frozen=True, kw_only=True):
    """One baseline's flags against its false-alarm rate, with each prompt counted once.

    It holds no count of prompts: with one, an auditor who adds requests of its own to the
    traffic could tell whether a private prompt equals a guess.
    """

    baseline: Hex256
    false_alarm_rate: float
    outcome: CountOutcome


class Audit(Record, frozen=True, kw_only=True, tag="audit"):
    verdict: Verdict
    reason: VerdictReason | None
    coverage: float
    count_tests: tuple[CountTest, ...]
    samples: tuple[SampleResult, ...]

    def positions(self, status: Status) -> list[int]:
        return [index for index, sample in enumerate(self.samples) if sample.status == status]

    def with_confirmation(self, state: Confirmation) -> list[int]:
        return [index for index, sample in enumerate(self.samples) if sample.confirmation == state]

    def findings(self) -> list[int]:
        """The samples behind a `suspect` verdict: the confirmed ones, or else all flagged."""
        return self.with_confirmation("confirmed") or self.positions("flagged")

    def open_questions(self) -> list[int]:
        """What a repair must answer for: the findings, and the flags that were never examined."""
        return sorted({*self.findings(), *self.with_confirmation("awaited")})


Result = Calibration | Audit


class Report(ModelDocument, frozen=True, kw_only=True):
    NAME = "report"

    kind: Kind
    request_digest: Hex256
    consent_digest: Hex256
    auditor: Hex256
    provider: Hex256
    measurement: Hex256
    simulated: bool
    result: Result

    @property
    def result_digest(self) -> str:
        """Equal for two reports that say the same, whichever enclave made them."""
        return sha256(encode(self.result))
