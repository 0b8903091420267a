"""From a request to the blocks of its stream, each a list of samples with their targets."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import chain, islice
from pathlib import Path

from enclave.audit.baseline import Baseline
from provider_client.requests.consent import consent_rules, require_company, traffic_to_send
from provider_client.requests.context import Context
from provider_client.requests.earlier import files_behind_findings, flagged_before
from provider_client.requests.planning.additions import plan_additions
from provider_client.requests.planning.assignment import LOST, Assigner, Job, Sample, Slot
from provider_client.requests.runs.fresh import FreshRuns
from provider_client.requests.selection import LogSelection
from sentinel_core.documents.exchange.declaration import Addition, Traffic
from sentinel_core.documents.request import Request, Target
from sentinel_core.documents.signing import Signed
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS

logger = logging.getLogger("provider_client")
# How far a calibration on traffic looks for logs that fit, before it settles for reruns.
_SEARCHED_PER_SAMPLE = 20


@dataclass(frozen=True, repr=False)
class PlannedBlock:
    """Samples that follow each other in a stream. `paths` has their captured files, if any."""

    targets: Sequence[Target]
    samples: Sequence[Sample]
    paths: Sequence[Path] = ()


@dataclass(frozen=True, repr=False)
class Plan:
    """All that a calibration or an audit sends. The last block of an audit is its own.

    With `additions` comes the request for the `calibration` that they follow.
    """

    blocks: Sequence[PlannedBlock]
    trigger_words: tuple[str, ...] = ()
    traffic: Traffic | None = None
    additions: Sequence[Addition] = ()
    calibration: Signed | None = None

    @property
    def jobs(self) -> list[Job]:
        """The distinct logs that are made here, with those of one target next to each other."""
        order = [target for block in self.blocks for target in block.targets]
        samples = chain.from_iterable(block.samples for block in self.blocks)
        jobs = {job.path: job for sample in samples for job in sample.jobs}
        ranks = {id(target): rank for rank, target in enumerate(order)}
        return sorted(jobs.values(), key=lambda job: ranks[id(job.target)])


def unfit_key(path: Path) -> tuple[str, str]:
    """Under which the ledger counts the audits that have reported this log as fitting nothing."""
    return "unfit", path.name


class Planner:
    """Plans one request. Planning again takes account of the damage that was found meanwhile."""

    def __init__(self, context: Context, selection: LogSelection, source: FreshRuns) -> None:
        self._context, self._selection, self._source = context, selection, source
        self._request, self._digest = context.request, context.signed.digest
        self._label, self._canonical = cache(context.spool.label), cache(context.models.canonical)
        self.left_due: set[Path] = set()

    def plan(self) -> Plan:
        request = self._request
        if request.kind == "calibrate":
            words = self._context.ledger.trigger_words(request.model_digest)
            slots = [self._slot(target, words) for target in request.targets]
            paths = [] if request.trials else self._calibration_traffic(request, slots)
            first, *further = slots
            blocks = [self._calibration(request, first, paths, self._selection.trial_paths)]
            blocks += [self._calibration(request, slot, paths) for slot in further]
            return Plan(blocks, trigger_words=words)
        if request.trials:
            assigner = self._assigner(self._pinned, self._digest)
            samples = assigner.trials(request.trials, self._selection.trial_paths)
            if not request.targets[0].can_confirm:
                marks = zip(samples, flagged_before(self._context), strict=True)
                samples = [replace(each, flagged_before=mark) for each, mark in marks]
            return Plan([PlannedBlock(request.targets, samples)])
        return self._traffic()

    @cached_property
    def due(self) -> list[Path]:
        """The traffic of an audit's period, and any that arrived too late for its own audit."""
        assert self._request.period
        return self._context.spool.due(self._request.period, self._request.auditor)

    @cached_property
    def _pinned(self) -> list[Slot]:
        """The slots of an audit's targets, with the words that their baselines were made with."""
        slots = []
        for target in self._request.targets:
            name, model = str(target.baseline), self._request.model_of(target).digest
            # Only loading a model shows which of today's digests an earlier release's stands for.
            if self._context.models.parts(model) is None and self._source.can_run(target):
                self._source.model(model)
            baseline = Baseline.from_bytes(self._context.ledger.recovery_copy(name), name)
            slots.append(self._slot(target, baseline.header.trigger_words))
        return slots

    def _traffic(self) -> Plan:
        context, request, selection = self._context, self._request, self._selection
        listed = traffic_to_send(context, self.due)
        most = request.samples or min(
            LIMITS.default_samples, consent_rules(context.policy).max_samples
        )
        if not selection.sent_paths:
            require_company(context, listed)
        paths = selection.draw(listed, most)
        calibration = context.stored_answer(request.calibration) if request.calibration else None
        blocks, slots, additions = [], list(self._pinned), []
        if calibration and calibration.verified.request.auditor == request.auditor:
            order = calibration.verified.request
            for addition in self._additions(order, paths):
                slot = self._slot(addition.target, addition.trigger_words)
                try:
                    traffic = [] if order.trials else self._calibration_traffic(order, [slot])
                except InputError as error:
                    self.leave_out(addition, error)
                    continue
                additions.append(addition)
                slots.append(slot)
                blocks.append(self._calibration(order, slot, traffic))
        # Kept for as long as the traffic is, since a replay may ask for them.
        assigner = self._assigner(slots, f"{self._digest}-reruns")
        samples = [
            assigner.traffic(path, self._label(path), damaged=path in selection.damaged)
            for path in paths
        ]
        # What still fits nothing was counted as unchecked in its own audit, and stays due.
        unfit = [p for p, s in zip(paths, samples, strict=True) if not s.log and s.cause != LOST]
        counted = context.ledger.uses(self._digest, map(unfit_key, unfit))
        self.left_due = {path for path, times in zip(unfit, counted, strict=True) if times}
        self.left_due -= set(context.spool.traffic(request.period)) if self.left_due else set()
        if self.left_due and not selection.sent_paths:
            require_company(context, [path for path in listed if path not in self.left_due])
        samples = [s for p, s in zip(paths, samples, strict=True) if p not in self.left_due]
        paths = [path for path in paths if path not in self.left_due]
        return Plan(
            [*blocks, PlannedBlock([slot.target for slot in slots], samples, paths)],
            traffic=self._declared_traffic(max(len(listed) - len(self.left_due), len(paths))),
            additions=[
                Addition(
                    target=each.target, samples=len(block.samples), trigger_words=each.trigger_words
                )
                for each, block in zip(additions, blocks, strict=True)
            ],
            calibration=calibration.verified.bundle.request if calibration and additions else None,
        )

    def leave_out(self, addition: Addition, why: Exception) -> None:
        """One model that cannot be calibrated must not hold up the audit of the others."""
        spool, model = self._context.spool, self._request.model_of(addition.target)
        logger.warning("model %s cannot be calibrated: %s", model.digest[:16], why)
        noted = spool.note(self._digest, "additions", list[Addition]) or []
        kept = [each for each in noted if each.target != addition.target]
        spool.keep_note(self._digest, "additions", kept)

    def _additions(self, order: Request, paths: Sequence[Path]) -> list[Addition]:
        spool = self._context.spool
        # Noted, so that a retry adds the same.
        additions = spool.note(self._digest, "additions", list[Addition])
        if additions is None:
            labels = filter(None, map(self._label, paths))
            additions = plan_additions(self._context, order, labels, self._source)
            if additions:
                spool.keep_note(self._digest, "additions", additions)
                logger.info("calibrating %d models that turned up in the traffic", len(additions))
        return additions

    def _declared_traffic(self, logged: int) -> Traffic:
        spool = self._context.spool
        if noted := spool.note(self._digest, "traffic", Traffic):
            return noted
        assert self._request.period
        activity = spool.activity(self._request.period, self.due)
        traffic = Traffic(
            served=max(activity.served, logged),
            logged=logged,
            trajectories=min(activity.trajectories, logged),
            rate=activity.rate,
            idle=activity.idle[: LIMITS.idle_periods],
        )
        spool.keep_note(self._digest, "traffic", traffic)
        return traffic

    def _calibration(
        self, order: Request, slot: Slot, traffic: Sequence[Path], trial_paths: Sequence[Path] = ()
    ) -> PlannedBlock:
        assigner, damaged = self._assigner([slot], self._digest), self._selection.damaged
        samples = assigner.trials(order.trials, trial_paths) or [
            assigner.borrowed(path, self._label(path), damaged=path in damaged) for path in traffic
        ]
        return PlannedBlock([slot.target], assigner.with_calibration_runs(samples), traffic)

    def _calibration_traffic(self, order: Request, slots: Sequence[Slot]) -> list[Path]:
        """A random sample of the period. Logs that fit come first, since reruns cost more."""
        spool, triggered = self._context.spool, files_behind_findings(self._context)
        paths = spool.traffic(order.period)
        if order is not self._request:
            # The calibration's own period may have expired, so later traffic makes up for it.
            later = sorted(set(spool.traffic()).difference(paths))
            paths = [*self._selection.shuffled(paths), *self._selection.shuffled(later)]
        else:
            paths = self._selection.shuffled(paths)
        leading, last = (self._assigner([each], self._digest) for each in (slots[0], slots[-1]))
        fitting, others, example, wanted = [], [], "", order.samples or 0
        for path in paths:
            label = self._label(path)
            if label is None or path.name in triggered:
                continue
            if not leading.borrowed(path, label).log:
                example = example or f". One does not fit the profile: {leading.misfit(label)}"
            elif last.own_target(label) is None:
                others.append(path)
            else:
                fitting.append(path)
            if len(fitting) >= wanted or len(others) >= _SEARCHED_PER_SAMPLE * wanted:
                break
        chosen = list(islice(chain(fitting, others), wanted))
        if len(chosen) < order.min_coverage * wanted:
            raise InputError(
                f"too few samples: the calibration asks for {wanted}, and {len(chosen)} "
                f"of the period's {len(paths)} logs can be used{example}"
            )
        return sorted(chosen, key=lambda path: path.name)

    def _slot(self, target: Target, words: tuple[str, ...]) -> Slot:
        return Slot(target, self._request.model_of(target), words, self._source.can_run(target))

    def _assigner(self, slots: Sequence[Slot], folder: str) -> Assigner:
        return Assigner(
            slots,
            self._context.spool,
            self._digest,
            folder,
            canonical=self._canonical,
        )
