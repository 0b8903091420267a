"""Which of a report's samples can be replayed, and which of them an inspection draws.

The auditor, the provider and the enclave all work this out from the same signed documents.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.report import Audit, Calibration, SampleResult
from sentinel_core.documents.request import Request, Target
from sentinel_core.documents.weights.inspection import InspectionOrder

# The digest of a `log` or an `own_run` is of that one log, and the sample's commitment holds its
# prompt. That of `runs` or an `examination` is a `runs_digest`, which holds the prompts too.
PartKind = Literal["log", "own_run", "runs", "examination"]


@dataclass(frozen=True)
class Part:
    """One digest in a report. An examination in a report of version 1 has none."""

    kind: PartKind
    target: Target
    model: ModelParts
    digest: str | None


@dataclass(frozen=True)
class Replayable:
    """All that a report says of the sample at `position` of the stream's block `block`."""

    block: int
    position: int
    parts: tuple[Part, ...]
    commitment: str | None = None

    @property
    def was_excused(self) -> bool:
        """Whether it was under suspicion, and the provider's fresh runs kept it from a finding."""
        return any(each.kind == "examination" for each in self.parts)


@dataclass(frozen=True)
class Draw:
    """The `samples` to replay, by their index among the `replayable` ones.

    `random` of them were drawn by the nonce. `hidden` are those whose number the auditor must not
    learn. `other_models` samples could not be drawn, since another checkpoint made them.
    """

    samples: dict[int, Replayable]
    replayable: int
    random: int
    hidden: frozenset[int]
    other_models: int

    @property
    def targets(self) -> list[Target]:
        """Those of the drawn samples, perhaps several times each."""
        return [part.target for each in self.samples.values() for part in each.parts]

    @property
    def encoders(self) -> list[str]:
        """The digests of the prompt encoders that the enclave needs."""
        return sorted({each.detector.encoder for each in self.targets if each.detector.encoder})

    def models_besides(self, inspected: str) -> list[str]:
        """The digests of the other models that it needs: other sets of adapters, and parents."""
        models = {part.model.digest for each in self.samples.values() for part in each.parts}
        parents = {each.detector.parent.digest for each in self.targets if each.detector.parent}
        return sorted((models | parents) - {inspected})


def replayable_samples(request: Request, result: Audit | Calibration) -> list[Replayable]:
    """The samples that have logs, and in an audit those of the calibrations that it made."""
    if isinstance(result, Calibration):
        return list(_of_calibrations(request, request.targets, result.by_target))
    targets, block = (*request.targets, *result.added), len(result.added)
    samples = [
        Replayable(block, position, parts, sample.commitment)
        for position, sample in enumerate(result.samples)
        if (parts := tuple(_parts(request, targets, sample)))
    ]
    return [*samples, *_of_calibrations(request, result.added, result.calibrations)]


def draw(
    order: InspectionOrder, inspected: str, request: Request, result: Audit | Calibration
) -> Draw:
    """A random draw, with every excused sample and every named one on top.

    Only samples of the `inspected` model's base are drawn, with whatever adapters they had.
    """
    assert order.replay
    everything = replayable_samples(request, result)
    models = [request.model_of(each) for each in request.targets]
    models += [each.parts[0].model for each in everything]
    bases = {each.base for each in models if each.digest == inspected}
    own = [each for each in everything if each.parts[0].model.base in bases]
    random = order.drawn_samples(range(len(own)))
    named = set(order.replay.named if request.trials else ())
    known = {*random, *(index for index, each in enumerate(own) if each.position in named)}
    excused = {index for index, each in enumerate(own) if each.was_excused}
    return Draw(
        samples={index: own[index] for index in sorted(known | excused)},
        replayable=len(own),
        random=len(random),
        hidden=frozenset(excused - known if request.period else ()),
        other_models=len(everything) - len(own),
    )


def _of_calibrations(
    request: Request, targets: Sequence[Target], calibrations: Sequence[Calibration]
) -> Iterator[Replayable]:
    for block, (target, calibration) in enumerate(zip(targets, calibrations, strict=False)):
        model = request.model_of(target)
        for position, digest in enumerate(calibration.logs):
            if digest:
                yield Replayable(block, position, (Part("runs", target, model, digest),))


def _parts(request: Request, targets: Sequence[Target], sample: SampleResult) -> Iterator[Part]:
    def part(kind: PartKind, target: int, digest: str | None) -> Part:
        return Part(kind, targets[target], request.model_of(targets[target]), digest)

    if sample.status == "unchecked":
        return
    if not request.finding:
        yield part("runs" if sample.rerun else "log", sample.target_index, sample.log_digest)
    if sample.own_run:
        yield part("own_run", sample.own_run.target, sample.own_run.log_digest)
    # Nobody forges runs in order to be found out, so those of a confirmed flag are left alone.
    if sample.confirmation in ("dismissed", "unresolved") or (
        request.finding and sample.confirmation is None
    ):
        yield part("examination", sample.flag_target, sample.runs_digest)
