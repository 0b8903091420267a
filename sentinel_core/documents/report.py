"""What the enclave releases. Nothing here may hold a score, a statistic or a private prompt."""

from typing import Annotated, Literal

import msgspec

from sentinel_core.documents.detectors import Departure
from sentinel_core.documents.exchange.declaration import Traffic
from sentinel_core.documents.kinds import ReportKind
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.request import Request, Target
from sentinel_core.documents.signing import ModelDocument
from sentinel_core.documents.weights.scan import ScanResult
from sentinel_core.encoding import Count, Hex256, Record, encode, sha256
from sentinel_core.logs.profile import Dtype

Verdict = Literal["clean", "suspect", "incomplete"]
# A report on traffic says only "checked" of a sample that is no part of a finding.
Status = Literal["clean", "flagged", "unchecked", "checked"]
UncheckedReason = Literal["omitted", "invalid", "no_baseline_fits"]
Confirmation = Literal["awaited", "confirmed", "dismissed", "unresolved"]
CountOutcome = Literal[
    "within_chance", "too_many_flags", "unexplained_flags", "too_few_prompts", "drift", "set_aside"
]
VerdictReason = Literal[
    "confirmed_flag",
    "too_many_flags",
    "low_coverage",
    "drift",
    "awaiting_confirmation",
    "unresolved_flag",
    "unexplained_flags",
    "too_few_prompts",
]
Sensitivity = dict[Departure, Annotated[float, msgspec.Meta(ge=0, le=1)]]
InspectionReason = Literal[
    "replay_mismatch", "noise_trigger", "replay_incomplete", "replay_partial", "scan_undecided"
]


class Window(Record, frozen=True, kw_only=True):
    """The repair window, both ends included: from the start of sampling to the last violation."""

    first_step: Count
    last_step: Count
    first_timestep: float
    last_timestep: float


class OwnRun(Record, frozen=True, kw_only=True):
    """A request's captured run, where it was scored beside the comparison with the parent."""

    target: Count
    log_digest: Hex256


class SampleResult(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What became of one sample. The log was a `rerun` if it was made again from the prompt.

    A flag has a `confirmation` wherever its detector and profile allow for one. A confirmed flag
    of a model with adapters has the `fault`: the fewest of its parts that show the same.
    """

    status: Status
    commitment: Hex256
    log_digest: Hex256 | None = None
    target: Count | None = None
    window: Window | None = None
    confirmation: Confirmation | None = None
    reason: UncheckedReason | None = None
    rerun: bool = False
    own_run: OwnRun | None = None
    fault: ModelParts | None = None
    # Of the fresh runs that examined it.
    runs_digest: Hex256 | None = None
    # Only the own run was flagged, and not the comparison with the parent.
    by_own_run: bool = False

    def __post_init__(self) -> None:
        if (self.status == "flagged") != bool(self.window):
            raise ValueError("a flag has a window, and nothing else has one")

    @property
    def target_index(self) -> int:
        """The position of its target, for a sample that was scored."""
        return 0 if self.target is None else self.target

    @property
    def flag_target(self) -> int:
        """The position of the target that raised its flag, and under which that is examined."""
        return self.own_run.target if self.own_run and self.by_own_run else self.target_index


class Calibration(Record, frozen=True, kw_only=True, omit_defaults=True, tag="calibration"):
    """A new baseline, and what it did on samples that its fit had left out.

    It flagged `false_alarms` of `held_out` distinct prompts, and by `sensitivity` that share of
    each kind of planted departure. `further` has the same for the request's later targets.
    `logs` binds each sample's runs, for a replay.
    """

    baseline: Hex256
    samples: Count
    set_aside: Count
    held_out: Annotated[int, msgspec.Meta(ge=1)]
    false_alarms: Count
    sensitivity: Sensitivity = msgspec.field(default_factory=dict)
    trigger_words: Count = 0
    further: "tuple[Calibration, ...]" = ()
    logs: tuple[Hex256 | None, ...] = ()

    @property
    def by_target(self) -> "tuple[Calibration, ...]":
        return (self, *self.further)


class CountTest(Record, frozen=True, kw_only=True, omit_defaults=True):
    """One baseline in an audit: what it can see, and the count of flags that cannot be examined.

    It holds no count of prompts: with one, an auditor who adds requests of its own to the
    traffic could tell whether a private prompt equals a guess.
    """

    baseline: Hex256
    false_alarm_rate: float
    outcome: CountOutcome
    sensitivity: Sensitivity = msgspec.field(default_factory=dict)
    trigger_words: Count = 0
    # Salted, so that they only tell whether a later baseline has further words.
    word_digests: tuple[Hex256, ...] = ()


class Audit(Record, frozen=True, kw_only=True, omit_defaults=True, tag="audit"):
    """A verdict on logs, with the samples and the baselines that it rests on.

    `added` continues the request's targets with the models that were calibrated in this audit,
    and `calibrations` has the result for each.
    `uncovered_inputs` counts, by name, the inputs such as images that reruns had to do without.
    In a report on traffic, `withheld` is the digest of the statuses that only the provider gets.
    It `awaits` a confirmation wherever there could be flags to examine, whether there are or not.
    """

    verdict: Verdict
    reason: VerdictReason | None
    coverage: float
    count_tests: tuple[CountTest, ...]
    samples: tuple[SampleResult, ...]
    added: tuple[Target, ...] = ()
    calibrations: tuple[Calibration, ...] = ()
    traffic: Traffic | None = None
    uncovered_inputs: dict[str, Count] = msgspec.field(default_factory=dict)
    withheld: Hex256 | None = None
    awaits: bool = False

    @property
    def needs_confirmation(self) -> bool:
        return self.awaits or bool(self.with_confirmation("awaited"))

    def positions(self, status: Status) -> list[int]:
        return [index for index, sample in enumerate(self.samples) if sample.status == status]

    def fits(self, request: Request) -> bool:
        as_many = not request.trials or len(self.samples) == len(request.trials)
        used = [each.target_index for each in self.samples]
        used += [each.own_run.target for each in self.samples if each.own_run]
        return as_many and max(used, default=0) < len(request.targets) + len(self.added)

    def checked(self) -> list[int]:
        return [index for index, sample in enumerate(self.samples) if sample.status != "unchecked"]

    def with_confirmation(self, state: Confirmation) -> list[int]:
        return [index for index, sample in enumerate(self.samples) if sample.confirmation == state]

    def findings(self) -> list[int]:
        """The samples behind a `suspect` verdict: the confirmed ones, or else those counted."""
        counted = {at for at, t in enumerate(self.count_tests) if t.outcome == "too_many_flags"}
        return self.with_confirmation("confirmed") or [
            position
            for position, each in enumerate(self.samples)
            if each.status == "flagged"
            and (each.target_index in counted or (each.own_run and each.own_run.target in counted))
        ]

    def open_questions(self) -> list[int]:
        """What a repair must answer for: the findings, and the flags that were never settled."""
        unsettled = self.with_confirmation("awaited") + self.with_confirmation("unresolved")
        return sorted({*self.findings(), *unsettled})


class Replayed(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What a replay found in the `drawn` samples, of which `checks` predictions were recomputed.

    A dismissed flag in traffic is always replayed, but is counted only if it was drawn at random
    too, or did not match.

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
    # The chance that one forged log is not drawn at all.
    escape_chance_single: float | None = None
    # The precision whose rounding was allowed for: the coarsest, if there are several.
    precision: Dtype | None = None
    # Checked samples that could not be drawn, since another checkpoint made them.
    other_models: Count = 0
    # Of the unchecked: those that no replay can check, as was settled before the draw.
    unreplayable: Count = 0


class Inspection(Record, frozen=True, kw_only=True, tag="inspection"):
    """A verdict on weights. `scan` and `replayed` are None unless the request asked for them."""

    verdict: Verdict
    reason: InspectionReason | None
    scan: ScanResult | None
    replayed: Replayed | None


Result = Calibration | Audit | Inspection


def outcome_of(result: Result) -> Verdict | Literal["calibrated"]:
    """The verdict, or for a calibration, which has none, that it is done."""
    return "calibrated" if isinstance(result, Calibration) else result.verdict


def calls_for_repair(result: Result) -> bool:
    """Whether it is a finding. Forged logs show that the provider cheated, not what to repair."""
    if isinstance(result, Inspection):
        return result.reason == "noise_trigger"
    return outcome_of(result) == "suspect"


def new_baselines(result: Result) -> list[str]:
    """The ids of the baselines that were made for this result, or for the audit that it follows."""
    if isinstance(result, Calibration):
        return [each.baseline for each in result.by_target]
    return [str(each.baseline) for each in result.added] if isinstance(result, Audit) else []


def result_digest(result: Result) -> str:
    """Equal for two reports that say the same, whichever enclave made them."""
    return sha256(encode(result))


class Report(ModelDocument, frozen=True, kw_only=True):
    """What an enclave signs: a result, bound to its request, both parties and the enclave."""

    NAME = "report"
    VERSION = 2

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
