"""The provider's offer and the auditor's request."""

from collections.abc import Collection
from typing import Annotated, Literal

import msgspec

from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.documents.kinds import KINDS, KindTraits, RequestKind
from sentinel_core.documents.model import ModelParts, Parent
from sentinel_core.documents.signing import ModelDocument, Signed
from sentinel_core.documents.weights.inspection import InspectionOrder
from sentinel_core.encoding import Count, Hex256, Record, Time
from sentinel_core.errors import VerificationError
from sentinel_core.limits import LIMITS
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import prompt_bytes

PromptSource = Literal["auditor", "traffic"]
ModelName = Annotated[str, msgspec.Meta(max_length=200)]
MAX_SEED = 2**63 - 1


class Offer(ModelDocument, frozen=True, kw_only=True):
    """A provider's signed list of what it can be audited on: a model, and how it is sampled.

    With a `parent` comes the profile of its `probe`. `trigger_words` counts the declared ones.
    `former_digests` are those that earlier releases gave these weights. The offer of a repaired
    model names the model that it `replaces`. The `name` is for people, and the provider's word.
    """

    NAME = "offer"
    VERSION = 2

    provider: Hex256
    profiles: Annotated[tuple[Profile, ...], msgspec.Meta(min_length=1, max_length=LIMITS.profiles)]
    encoder: Hex256 | None = None
    parts: ModelParts | None = None
    parent: Parent | None = None
    probe: Profile | None = None
    trigger_words: Count = 0
    former_digests: Annotated[tuple[Hex256, ...], msgspec.Meta(max_length=16)] = ()
    replaces: Hex256 | None = None
    name: ModelName = ""
    issued: Time | None = None

    def __post_init__(self) -> None:
        if (self.parent is None) != (self.probe is None):
            raise ValueError("a parent and the profile of its probe go together")
        if self.parts and self.parts.digest != self.model_digest:
            raise ValueError("the model's parts do not give its digest")

    @property
    def digests(self) -> tuple[str, ...]:
        """Every digest that stands for the offered model."""
        return (self.model_digest, *self.former_digests)


class Target(Record, frozen=True, kw_only=True):
    """A model under a profile, and how to score it. An audit pins the baseline.

    Without a `model`, it is the one that the request names.
    """

    profile: Profile
    detector: DetectorSettings
    baseline: Hex256 | None = None
    model: ModelParts | None = None

    @property
    def can_confirm(self) -> bool:
        """Whether its flags can be examined on fresh runs of their prompts."""
        return self.detector.traits.can_confirm and self.profile.follows_from_prompt


class Trial(Record, frozen=True, omit_defaults=True):
    """One image that the auditor asks for."""

    prompt: str
    seed: Annotated[int, msgspec.Meta(ge=0, le=MAX_SEED)]
    negative_prompt: str = ""
    prompt_2: str = ""

    def prompt_bytes(self) -> bytes:
        texts = {"negative_prompt": self.negative_prompt, "prompt_2": self.prompt_2}
        return prompt_bytes({"prompt": self.prompt, **texts})


class Period(Record, frozen=True):
    """A span of time, without its end."""

    since: Time
    until: Time

    def __post_init__(self) -> None:
        if self.since >= self.until:
            raise ValueError("the period must start before it ends")


class Suspicion(Record, frozen=True):
    """A flagged sample of an earlier report, and the target under which to examine its prompt."""

    commitment: Hex256
    target: Count
    confirmed: bool = False


class Finding(Record, frozen=True):
    """What a re-audit looks for again. `request_digest` names the audit that found it.

    `fault` is the digest of the model that the re-audited one replaces. `word_digests` are of the
    trigger words that were declared then: declaring the trigger afterwards is no repair.
    """

    request_digest: Hex256
    suspicions: Annotated[tuple[Suspicion, ...], msgspec.Meta(min_length=1)]
    fault: Hex256 | None = None
    word_digests: tuple[Hex256, ...] = ()


class Request(ModelDocument, frozen=True, kw_only=True):
    """What an auditor asks of a provider: about its `trials`, a `period`, a `finding` or weights.

    `samples` is None where an audit covers all of the period. An `inspection` has none, and no
    `targets`. With `only_due`, traffic that has been audited often enough is left out. A model in
    the traffic that has no target gets one under the request whose digest is `calibration`.
    """

    NAME = "request"
    VERSION = 2

    id: Annotated[str, msgspec.Meta(pattern=r"\A[0-9a-f]{32}\Z")]
    kind: RequestKind
    auditor: Hex256
    provider: Hex256
    delivery_key: bytes
    issued: Time
    deadline: Time
    targets: Annotated[tuple[Target, ...], msgspec.Meta(max_length=LIMITS.targets)]
    samples: Annotated[int, msgspec.Meta(ge=1, le=LIMITS.samples)] | None
    min_coverage: Annotated[float, msgspec.Meta(gt=0, le=1)]
    trials: tuple[Trial, ...] = ()
    period: Period | None = None
    finding: Finding | None = None
    inspection: InspectionOrder | None = None
    only_due: bool = False
    calibration: Hex256 | None = None
    model_name: ModelName = ""

    def __post_init__(self) -> None:
        calibrating = self.kind == "calibrate"
        subjects = ("trials", "period", "finding", "inspection")
        covered = [name for name in subjects if getattr(self, name)]
        if len(covered) != 1 or covered[0] not in self.traits.covers:
            raise ValueError(f"a {self.kind} request has {' or '.join(self.traits.covers)}")
        if bool(self.targets) == bool(self.inspection) or (self.inspection and self.samples):
            raise ValueError("every request but an inspection has targets and samples")
        listed = self.finding.suspicions if self.finding else self.trials
        if listed and self.samples != len(listed):
            raise ValueError("the sample count differs from the number of prompts")
        if self.trials and not calibrating and len(self.targets) != 1:
            raise ValueError(f"a {self.kind} request covers one profile")
        parents = [each.detector.traits.uses_parent for each in self.targets]
        if calibrating and len(parents) > 1 and parents != [True, False]:
            raise ValueError("a calibration covers one profile, and perhaps a parent before it")
        if calibrating and any(self.model_of(t).digest != self.model_digest for t in self.targets):
            raise ValueError("a calibration covers one model")
        if (self.only_due or self.calibration) and self.kind != "traffic":
            raise ValueError("only an audit of traffic takes `only_due` and `calibration`")
        if self.finding and max(s.target for s in self.finding.suspicions) >= len(self.targets):
            raise ValueError("the finding names a profile that the request lacks")
        if len({(self.model_of(each), each.profile.id) for each in self.targets}) != len(
            self.targets
        ):
            raise ValueError("a profile appears twice")
        if any((target.baseline is None) != calibrating for target in self.targets):
            raise ValueError("an audit pins its baselines, and a calibration has none")
        least, most = LIMITS.min_calibration_prompts, LIMITS.calibration_samples
        if calibrating and not least <= (self.samples or 0) <= most:
            raise ValueError(f"a calibration takes from {least} to {most} samples")

    def model_of(self, target: Target) -> ModelParts:
        return target.model or ModelParts(self.model_digest)

    @property
    def traits(self) -> KindTraits:
        return KINDS[self.kind]

    @property
    def profiles(self) -> tuple[Profile, ...]:
        if self.inspection:
            return (self.inspection.profile,)
        return tuple(target.profile for target in self.targets)

    @property
    def encoders(self) -> list[str]:
        return sorted({each.detector.encoder for each in self.targets if each.detector.encoder})

    @property
    def source(self) -> PromptSource:
        return "traffic" if self.period else "auditor"

    @property
    def name(self) -> str:
        return f"{self.kind}-{self.id[:8]}"


def open_request(signed: Signed, auditors: Collection[str]) -> Request:
    """The request, if one of these auditors has signed it."""
    request = signed.verify(Request, auditors)
    if request.auditor != signed.signer:
        raise VerificationError("the request names another auditor than its signer")
    return request
