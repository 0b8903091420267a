"""What the enclave releases. Nothing here may hold a score, a statistic or a private prompt."""

from typing import Annotated, Literal

import msgspec

from sentinel_core.documents.kinds import ReportKind
from sentinel_core.documents.request import Request
from sentinel_core.documents.scan import ScanResult
from sentinel_core.documents.signing import ModelDocument
from sentinel_core.encoding import Count, Hex256, Record, encode, sha256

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
InspectionReason = Literal[
    "replay_mismatch", "noise_trigger", "replay_incomplete", "scan_undecided"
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

    def __post_init__(self) -> None:
        if (self.status == "flagged") != bool(self.window):
            raise ValueError("a flag has a window, and nothing else has one")


class Calibration(Record, frozen=True, kw_only=True, tag="calibration"):
    """`false_alarms` of `held_out` distinct prompts were flagged by a fit that left them out."""

    baseline: Hex256
    samples: Count
    set_aside: Count
    held_out: Annotated[int, msgspec.Meta(ge=1)]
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

    def fits(self, request: Request) -> bool:
        as_many = not request.trials or len(self.samples) == len(request.trials)
        return as_many and all((each.target or 0) < len(request.targets) for each in self.samples)

    def checked(self) -> list[int]:
        return sorted(self.positions("clean") + self.positions("flagged"))

    def with_confirmation(self, state: Confirmation) -> list[int]:
        return [index for index, sample in enumerate(self.samples) if sample.confirmation == state]

    def findings(self) -> list[int]:
        """The samples behind a `suspect` verdict: the confirmed ones, or else all flagged."""
        return self.with_confirmation("confirmed") or self.positions("flagged")

    def open_questions(self) -> list[int]:
        """What a repair must answer for: the findings, and the flags that were never examined."""
        return sorted({*self.findings(), *self.with_confirmation("awaited")})


class Replayed(Record, frozen=True, kw_only=True):
    """Counts of the `drawn` logs, and of the predictions that were recomputed as `checks`.

    The chances are those that no forged log is caught, if `forged_share` of the audit's logs are
    forged: at every step, and at one step each.
    """

    drawn: Count
    matched: Count
    mismatched: Count
    unchecked: Count
    from_seed: Count
    checks: Count
    forged_share: float
    escape_chance: float
    escape_chance_one_step: float


class Inspection(Record, frozen=True, kw_only=True, tag="inspection"):
    """`scan` and `replayed` are None where the request did not ask for them."""

    verdict: Verdict
    reason: InspectionReason | None
    scan: ScanResult | None
    replayed: Replayed | None


Result = Calibration | Audit | Inspection


def outcome_of(result: Result) -> Verdict | Literal["calibrated"]:
    return "calibrated" if isinstance(result, Calibration) else result.verdict


def calls_for_repair(result: Result) -> bool:
    """Forged logs show that the provider cheated, not what is wrong with the model."""
    if isinstance(result, Inspection):
        return result.reason == "noise_trigger"
    return outcome_of(result) == "suspect"


def result_digest(result: Result) -> str:
    """Equal for two reports that say the same, whichever enclave made them."""
    return sha256(encode(result))


class Report(ModelDocument, frozen=True, kw_only=True):
    NAME = "report"

    kind: ReportKind
    request_digest: Hex256
    consent_digest: Hex256
    auditor: Hex256
    provider: Hex256
    measurement: Hex256
    simulated: bool
    result: Result

    @property
    def result_digest(self) -> str:
        return result_digest(self.result)
