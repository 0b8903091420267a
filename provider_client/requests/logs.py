"""One request's way from the auditor's signature to the log enclave's final report.

1. Check the request against the provider's consent rules.
2. Choose the samples, and make the logs that the spool lacks.
3. Stream them, and store the report with what opens its flags.
4. If flags await confirmation, make the fresh runs that examine them, and stream those.

Every step can be repeated, so a request that broke off resumes where it was.
"""

import dataclasses
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from itertools import chain, groupby
from pathlib import Path

import msgspec
from msgspec.structs import replace

from enclave.audit.confirmation_plan import audited_prompts
from enclave.audit.new_baseline import make_baseline
from enclave.audit.scorer import scorers_of
from provider_client.ledger import Flagged
from provider_client.requests.consent import (
    consent_rules,
    require_consent,
    require_few_repeats,
    require_own_finding,
)
from provider_client.requests.context import Answer, Context
from provider_client.requests.kept import keep_blocks
from provider_client.requests.planning.assignment import LOST, Sample
from provider_client.requests.planning.blocks import Plan, Planner, unfit_key
from provider_client.requests.protocol import exchange
from provider_client.requests.runs.confirmation import ConfirmationRuns
from provider_client.requests.runs.fresh import FreshRuns
from provider_client.requests.runs.generation import generate_shares, generate_trials
from provider_client.requests.runs.pictures import draw_unresolved
from provider_client.requests.runs.sharding import ProcessGroup
from provider_client.requests.selection import LogSelection
from sentinel_core.client.locking import exclusively
from sentinel_core.crypto import cipher
from sentinel_core.crypto.stream import Part, Segment
from sentinel_core.documents.detectors import revisions
from sentinel_core.documents.exchange.declaration import Declaration
from sentinel_core.documents.report import Audit, new_baselines
from sentinel_core.documents.request import Finding, Period, Target, open_request
from sentinel_core.encoding import encode, sha256
from sentinel_core.errors import (
    CalibrationError,
    DamagedFileError,
    InputError,
    RefusedError,
    VerificationError,
)
from sentinel_core.limits import LIMITS
from sentinel_core.v1 import enclave_pb2 as wire
from sentinel_core.v1 import log_pb2
from sentinel_core.verify.report import VerifiedReport

logger = logging.getLogger("provider_client")
# For one model, more would not change the verdict. The re-audit examines the flags that are left.
_ENOUGH_CONFIRMED = 32
# Under drift most samples may be flagged, and the verdict cannot become `clean` anyway.
_ENOUGH_UNDER_DRIFT = 96
_REJECTED = "the pipeline rejects its prompt"


@dataclass(kw_only=True, repr=False)
class LogRequestHandler(Context):
    """Answers one request for the log enclave. Close its `source` afterwards."""

    group: ProcessGroup | None = None
    _recovered: int = 0

    @cached_property
    def source(self) -> FreshRuns:
        # Only the leader of a group talks to the enclave.
        return FreshRuns(self, checks_enclave=self.group is None or self.group.leads)

    @cached_property
    def selection(self) -> LogSelection:
        return LogSelection(self.request, self.signed.digest, self.spool, self.identity)

    def answer(self, *, generate: bool) -> Answer:
        """Without `generate`, the logs of the request's own prompts must be in the spool."""
        with exclusively(self.home, self.signed.digest):
            if answer := self.stored_answer(self.signed.digest):
                logger.info("this request was answered before; its logs are not sent again")
            else:
                answer = self._first_answer(generate)
            return self._with_pictures(self._confirm(answer))

    def assist(self, group: ProcessGroup) -> None:
        """Makes the logs that the leader of the group asks of this process."""
        jobs = Planner(self, self.selection, self.source).plan().jobs if self.request.trials else []
        generate_shares(jobs, self.spool, self.source, group)

    def _first_answer(self, generate: bool) -> Answer:
        # 1.
        request, digest = self.request, self.signed.digest
        check = partial(
            require_consent, request, digest, self.policy, self.ledger, datetime.now(UTC)
        )
        check()
        if request.finding:
            return self._reaudit(request.finding)
        # A missing encoder should show now, not after the generation.
        for encoder in request.encoders:
            self.models.encoder(encoder)
        missing = sum(not path.exists() for path in self.selection.trial_paths)
        if missing and not generate:
            raise InputError(
                f"the spool lacks {missing} of this request's {len(request.trials)} logs; "
                "make them with `sentinel provider run`, or import them with --request"
            )
        planner = Planner(self, self.selection, self.source)
        while True:
            # 2.
            plan = self._with_logs(planner.plan())
            try:
                # 3.
                if request.kind != "calibrate":
                    answer = self._submit(plan)
                    if request.period and answer.verified.audit.coverage >= request.min_coverage:
                        self._mark_audited(request.period, plan, planner)
                    return answer
                with exclusively(self.home, "calibration"):
                    # Another calibration may have taken the last allowed baseline meanwhile.
                    check()
                    return self._submit(plan)
            except RefusedError as error:
                if error.code == "calibration" and self._left_out_an_addition(plan, planner):
                    continue
                # To the enclave, damage on our disk looks like tampering. Only our own files can
                # tell the two apart: anybody could have written the refusal.
                searched = (self.selection.find_damage(b.samples, b.targets) for b in plan.blocks)
                if error.code != "broken_stream" or not any(list(searched)):
                    raise

    def _mark_audited(self, period: Period, plan: Plan, planner: Planner) -> None:
        """What fitted no baseline stays due, for an audit that has one for it."""
        pairs = zip(plan.blocks[-1].paths, plan.blocks[-1].samples, strict=True)
        unfit = {p for p, each in pairs if not each.log and each.cause not in (LOST, _REJECTED)}
        keys = map(unfit_key, unfit)
        self.ledger.count_uses(self.signed.digest, keys, allowed=LIMITS.samples, keep=True)
        done = set(planner.due) - unfit - planner.left_due
        self.spool.mark_audited(period, self.request.auditor, done)

    def _left_out_an_addition(self, plan: Plan, planner: Planner) -> bool:
        """Finds the added model whose calibration fails, by the enclave's own code."""
        for addition, block in zip(plan.additions, plan.blocks, strict=False):
            assert plan.calibration
            parts = self.selection.plaintext(block.samples, block.targets, self.models)
            damaged = DamagedFileError("a log in the spool is damaged")
            try:
                make_baseline(
                    cipher.Reader(p.open(damaged) if isinstance(p, Segment) else p for p in parts),
                    open_request(plan.calibration, [self.request.auditor]),
                    addition.target,
                    samples=addition.samples,
                    trigger_words=addition.trigger_words,
                    salt=b"",
                    request_digest=self.signed.digest,
                )
            except CalibrationError as error:
                planner.leave_out(addition, error)
                return True
        return False

    def _with_logs(self, plan: Plan) -> Plan:
        """Makes the plan's logs. A user's request that cannot be run again goes unchecked."""
        if self.request.trials:
            generate_trials(plan.jobs, self.spool, self.source, self.progress, self.group)
            return plan
        self._require_few_repeats(_sent_traffic(plan), keep=False)
        jobs, start = plan.jobs, 0
        for target, alike in groupby(jobs, key=lambda job: job.target):
            runs = {job.path: job.run for job in alike}

            def tick(done: int, start: int = start) -> None:
                self.progress("Running prompts again", start + done, len(jobs))

            self.source.make_where_possible(target, runs, tick)
            start += len(runs)
        blocks = [
            dataclasses.replace(b, samples=list(map(_as_made, b.samples))) for b in plan.blocks
        ]
        return dataclasses.replace(plan, blocks=blocks)

    def _submit(self, plan: Plan) -> Answer:
        selection, own = self.selection, plan.blocks[-1]
        if is_audit := self.request.traits.audits_logs:
            selection.remember(own.paths, own.targets, own.samples)
        keep_blocks(self.spool, self.signed.digest, [block.samples for block in plan.blocks])
        declaration = Declaration(
            word_salt=self.identity.derive("trigger words"),
            trigger_words=plan.trigger_words,
            traffic=plan.traffic,
            additions=tuple(plan.additions),
        )
        verified, baselines = self._exchange(
            chain.from_iterable(
                selection.plaintext(block.samples, block.targets, self.models)
                for block in plan.blocks
            ),
            declaration,
            samples=len(own.samples),
            traffic=_sent_traffic(plan),
            attached=encode(plan.calibration) if plan.calibration else b"",
        )
        flagged = [
            Flagged(at, own.samples[at].prompt, own.samples[at].seed, selection.sample_salt(at))
            for at in (verified.audit.positions("flagged") if is_audit else ())
        ]
        return self._store(verified, flagged, baselines)

    def _confirm(self, answer: Answer) -> Answer:
        # 4.
        verified = answer.verified
        if verified.earlier or not self.request.traits.audits_logs:
            return answer
        audit = verified.audit
        if not audit.needs_confirmation or "confirm" not in consent_rules(self.policy).kinds:
            return answer
        awaited = audit.with_confirmation("awaited")
        indices = [audit.samples[position].flag_target for position in awaited]
        at_hand = {index for index in set(indices) if self.source.can_run(verified.targets[index])}
        if at_hand != set(indices):
            logger.warning("to confirm the flags, answer this request again with --model")
        if awaited and not at_hand:
            return answer

        known = {each.position: each for each in answer.flagged}
        subjects = [
            (known.get(position) if index in at_hand else None, index)
            for position, index in zip(awaited, indices, strict=True)
        ]

        def enough(target: int, examined: int, confirmed: int) -> bool:
            drifted = audit.count_tests[target].outcome == "drift"
            return confirmed >= _ENOUGH_CONFIRMED or (drifted and examined >= _ENOUGH_UNDER_DRIFT)

        runs = self._confirmation_runs(subjects, len(audit.samples), audit.added)
        runs.prepare(partial(self.progress, "Confirming flags"), enough)
        if at_hand != set(indices) and not runs.has_confirmed:
            # An audit has one confirmation, so that must wait for the other models.
            return answer
        confirmation, _ = self._exchange(runs.plaintext(), Declaration(), earlier=verified)
        return self._store(confirmation, answer.flagged)

    def _with_pictures(self, answer: Answer) -> Answer:
        if not isinstance(answer.verified.report.result, Audit):
            return answer
        pictures = draw_unresolved(answer, self.source, self.home / "unresolved")
        return dataclasses.replace(answer, pictures=pictures)

    def _reaudit(self, finding: Finding) -> Answer:
        known = require_own_finding(self.request, self.stored_answer(finding.request_digest))
        subjects = [(known[each.commitment], each.target) for each in finding.suspicions]
        runs = self._confirmation_runs(subjects, len(subjects))
        runs.prepare(partial(self.progress, "Re-auditing"))
        verified, _ = self._exchange(runs.plaintext(), Declaration())
        flagged = verified.audit.positions("flagged")
        return self._store(verified, [replace(subjects[i][0], position=i) for i in flagged])

    def _confirmation_runs(
        self,
        subjects: Sequence[tuple[Flagged | None, int]],
        samples: int,
        added: Sequence[Target] = (),
    ) -> ConfirmationRuns:
        names = [str(target.baseline) for target in (*self.request.targets, *added)]
        baselines = {name: self.ledger.recovery_copy(name) for name in names}
        scorers = scorers_of(self.request, baselines, added)
        audited = audited_prompts(self.request, samples)
        return ConfirmationRuns(
            self.signed.digest, scorers, subjects, audited, self.spool, self.source
        )

    def _exchange(
        self,
        body: Iterable[Part],
        declaration: Declaration,
        *,
        samples: int = 0,
        traffic: Sequence[Path] = (),
        attached: bytes = b"",
        earlier: VerifiedReport | None = None,
    ) -> tuple[VerifiedReport, list[bytes]]:
        """The report, and the provider's copies of the baselines that were made for it."""
        digest, added, opening = self.signed.digest, [], b""
        if earlier:
            opening = earlier.opening
            attached = encode(replace(earlier.bundle, receipt=None))
            added = list(map(self.ledger.recovery_copy, new_baselines(earlier.report.result)))
        is_first_try = not self.ledger.has_uses(digest)

        def plaintext(ready: wire.Ready) -> Iterator[Part]:
            _require_same_release(ready, self.request.targets)
            # Counted before the logs leave: the auditor may get a report that we never see.
            self._require_few_repeats(traffic, keep=True)
            baselines = self._recovery_copies(ready.wanted) + added
            preamble = log_pb2.Preamble(
                samples=samples,
                baseline_salt=self.selection.salt("baseline"),
                baseline_sizes=map(len, baselines),
                earlier_size=len(attached),
                opening_size=len(opening),
                declaration=encode(replace(declaration, revisions=revisions())),
            )
            yield from (cipher.framed(preamble), *baselines, attached, opening)
            yield from body

        follows = earlier.bundle.report.digest if earlier else None
        try:
            verified, private = exchange(
                self.transport, self.policy, self.identity, self.signed, plaintext, follows
            )
        except RefusedError as error:
            if error.is_proven and is_first_try:
                self.ledger.forget_uses(digest)
            raise
        baselines = msgspec.msgpack.decode(private, type=list[bytes]) if private else []
        if not earlier and list(map(sha256, baselines)) != new_baselines(verified.report.result):
            raise VerificationError("the recovery copy is not the baseline in the report")
        return verified, baselines

    def _require_few_repeats(self, traffic: Sequence[Path], *, keep: bool) -> None:
        rules, digest = consent_rules(self.policy), self.signed.digest
        require_few_repeats(self.request, digest, traffic, rules, self.ledger, keep=keep)

    def _recovery_copies(self, wanted: Sequence[wire.WantedBaseline]) -> list[bytes]:
        pinned = [target.baseline for target in self.request.targets]
        if len(wanted) > len(pinned) or any(each.id not in pinned for each in wanted):
            raise VerificationError("the enclave asks for a baseline that the request does not pin")
        for each in wanted:
            if each.damaged:
                logger.warning(
                    "the enclave's sealed file of baseline %s is corrupt; sending our copy",
                    each.id[:16],
                )
        self._recovered += len(wanted)
        return [self.ledger.recovery_copy(each.id) for each in wanted]

    def _store(
        self, verified: VerifiedReport, flagged: Sequence[Flagged], baselines: Sequence[bytes] = ()
    ) -> Answer:
        self.ledger.store_answer(verified, flagged, baselines)
        return Answer(verified, verified.save(self.home), flagged, self._recovered)


def _as_made(sample: Sample) -> Sample:
    if sample.log and sample.log.job and not sample.log.path.exists():
        return Sample(sample.prompt, sample.seed, cause=_REJECTED)
    if all(job.path.exists() for job in sample.calibration_runs):
        return sample
    return dataclasses.replace(sample, calibration_runs=())


def _sent_traffic(plan: Plan) -> list[Path]:
    """The captured requests that count as used. One that no baseline fits stays due."""
    own = plan.blocks[-1] if plan.traffic else plan.blocks[0]
    pairs = zip(own.paths, own.samples, strict=False)
    return [path for path, sample in pairs if sample.log or sample.cause == LOST]


def _require_same_release(ready: wire.Ready, targets: Sequence[Target]) -> None:
    for name in {each.detector.name for each in targets}:
        theirs, ours = ready.revisions.get(name), revisions()[name]
        if theirs != ours:
            raise InputError(
                f"the enclave and this client have different revisions of the detector {name} "
                f"({theirs or 'an earlier one'} and {ours}); upgrade the older of the two"
            )
