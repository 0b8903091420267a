"""One request's way from the auditor's signature to the final report."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from enclave.audit.scorer import scorers_of
from provider_client.ledger import Flagged
from provider_client.locking import exclusively
from provider_client.requests.confirmation import ConfirmationRuns
from provider_client.requests.consent import (
    consent_rules,
    require_consent,
    require_few_repeats,
    require_sample_count,
)
from provider_client.requests.context import Answer, Context
from provider_client.requests.generation import generate_trials
from provider_client.requests.protocol import check_enclave, exchange
from provider_client.requests.selection import LogSelection
from provider_client.requests.sharding import ProcessGroup
from sentinel_core.crypto import cipher
from sentinel_core.crypto.stream import Part
from sentinel_core.documents.report import Audit
from sentinel_core.documents.request import Finding, Request
from sentinel_core.encoding import encode
from sentinel_core.errors import ConsentError, RefusedError, VerificationError
from sentinel_core.v1 import log_pb2
from sentinel_core.v1.enclave_pb2 import WantedBaseline
from sentinel_core.verify.report import VerifiedReport

if TYPE_CHECKING:
    from provider_client.diffusion.model import Model

logger = logging.getLogger("provider_client")
# More would not change the verdict. The re-audit examines the flags that are left.
_ENOUGH_CONFIRMED = 32
# Under drift most samples may be flagged, and the verdict cannot become `clean` anyway.
_ENOUGH_UNDER_DRIFT = 96


@dataclass(kw_only=True, repr=False)
class LogRequestHandler(Context):
    selection: LogSelection
    batch_size: int | None
    group: ProcessGroup | None = None
    _recovered: int = 0

    def answer(self, *, generate: bool) -> Answer:
        with exclusively(self.home, self.signed.digest):
            return self._answer(generate)

    def _answer(self, generate: bool) -> Answer:
        request = self._request
        if stored := self.stored_answer(self.signed.digest):
            logger.info("this request was answered before; its logs are not sent again")
            return self._confirm(stored)
        arrived = datetime.now(UTC)
        check = partial(
            require_consent, request, self.signed.digest, self.policy, self.ledger, arrived
        )
        check()
        if request.finding:
            return self._reaudit(request.finding)
        # A missing encoder should show now, not after the generation.
        for encoder in {target.detector.encoder for target in request.targets}:
            if encoder:
                self.models.encoder(encoder)
        if generate:
            generate_trials(
                self.selection,
                self.spool,
                lambda: self._model,
                self.batch_size,
                self.progress,
                self.group,
            )
        if request.kind != "calibrate":
            return self._confirm(self._submit())
        with exclusively(self.home, "calibration"):
            # Another calibration may have taken the last allowed baseline meanwhile.
            check()
            return self._submit()

    @property
    def _request(self) -> Request:
        return self.selection.request

    @cached_property
    def _model(self) -> "Model":
        check_enclave(self.transport, self.policy)
        return self.models.requested_model(self._request, self.model, self.device)

    def _submit(self) -> Answer:
        paths = self.selection.select(self.ledger.flagged_prompts)
        require_sample_count(len(paths), consent_rules(self.policy))
        traffic = paths if self._request.period else []
        self._require_few_repeats(traffic, keep=False)
        verified, baseline = self._send_logs(paths, traffic)
        result = verified.report.result
        flagged = [
            Flagged(position, label.prompt, label.seed, self.selection.sample_salt(position))
            for position in (result.positions("flagged") if isinstance(result, Audit) else ())
            if (label := self.spool.label(paths[position]))
        ]
        return self._store(verified, flagged, baseline)

    def _send_logs(
        self, paths: Sequence[Path], traffic: Sequence[Path]
    ) -> tuple[VerifiedReport, bytes]:
        while True:
            body = self.selection.plaintext(paths, self.models)
            try:
                return self._exchange(body, samples=len(paths), traffic=traffic)
            except RefusedError as error:
                # To the enclave, damage on our disk looks like tampering. Only our own files can
                # tell the two apart: anybody could have written the refusal.
                if error.code != "broken_stream" or not self.selection.find_damage(paths):
                    raise

    def _confirm(self, answer: Answer) -> Answer:
        verified, audit = answer.verified, answer.verified.report.result
        if verified.earlier or not isinstance(audit, Audit):
            return answer
        awaited = audit.with_confirmation("awaited")
        if not awaited or "confirm" not in consent_rules(self.policy).kinds:
            return answer
        if self.model is None and not self.models.knows(self._request.model_digest):
            logger.warning("to confirm the flags, answer this request again with --model")
            return answer

        drifted = any(test.outcome == "drift" for test in audit.count_tests)
        known = {each.position: each for each in answer.flagged}
        work = self._confirmation_runs(
            [(known.get(i), audit.samples[i].target or 0) for i in awaited]
        )
        work.prepare(
            self._model,
            self.batch_size,
            partial(self.progress, "Confirming flags"),
            lambda examined, confirmed: (
                confirmed >= _ENOUGH_CONFIRMED or (drifted and examined >= _ENOUGH_UNDER_DRIFT)
            ),
        )
        confirmation, _ = self._exchange(work.plaintext(), earlier=verified)
        return self._store(confirmation, answer.flagged)

    def _reaudit(self, finding: Finding) -> Answer:
        found = self.ledger.answer(finding.request_digest)
        known = {each.commitment: each for each in (found[1] if found else ())}
        if any(suspicion.commitment not in known for suspicion in finding.suspicions):
            raise ConsentError("the re-audit names samples that no report in this ledger flagged")
        subjects = [(known[each.commitment], each.target) for each in finding.suspicions]
        work = self._confirmation_runs(subjects)
        work.prepare(self._model, self.batch_size, partial(self.progress, "Re-auditing"))
        verified, _ = self._exchange(work.plaintext())
        flagged = verified.audit.positions("flagged")
        return self._store(verified, [replace(subjects[i][0], position=i) for i in flagged])

    def _confirmation_runs(
        self, subjects: Sequence[tuple[Flagged | None, int]]
    ) -> ConfirmationRuns:
        names = [str(target.baseline) for target in self._request.targets]
        scorers = scorers_of(
            self._request, {name: self.ledger.recovery_copy(name) for name in names}
        )
        return ConfirmationRuns(self.signed.digest, scorers, subjects, self.spool, self.models)

    def _exchange(
        self,
        body: Iterable[Part],
        *,
        samples: int = 0,
        traffic: Sequence[Path] = (),
        earlier: VerifiedReport | None = None,
    ) -> tuple[VerifiedReport, bytes]:
        attached = encode(replace(earlier.bundle, receipt=None)) if earlier else b""

        def plaintext(wanted: Sequence[WantedBaseline]) -> Iterator[Part]:
            # Counted before the logs leave: the auditor may get a report that we never see.
            self._require_few_repeats(traffic, keep=True)
            baselines = self._recovery_copies(wanted)
            preamble = log_pb2.Preamble(
                samples=samples,
                baseline_salt=self.selection.salt("baseline"),
                baseline_sizes=map(len, baselines),
                earlier_size=len(attached),
            )
            yield from (cipher.framed(preamble), *baselines, attached)
            yield from body

        follows = earlier.bundle.report.digest if earlier else None
        return exchange(self.transport, self.policy, self.identity, self.signed, plaintext, follows)

    def _require_few_repeats(self, traffic: Sequence[Path], *, keep: bool) -> None:
        rules, digest = consent_rules(self.policy), self.signed.digest
        require_few_repeats(self._request, digest, traffic, rules, self.ledger, keep=keep)

    def _recovery_copies(self, wanted: Sequence[WantedBaseline]) -> list[bytes]:
        pinned = [target.baseline for target in self._request.targets]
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
        self, verified: VerifiedReport, flagged: Sequence[Flagged], baseline: bytes = b""
    ) -> Answer:
        self.ledger.store_answer(verified, flagged, baseline)
        self.spool.discard_runs(self.signed.digest)
        # An audit's logs stay, since an inspection may ask for them again.
        if self._request.kind == "calibrate":
            self.spool.discard_request(self.signed.digest)
        self.spool.retention.expire_requests()
        return Answer(verified, verified.save(self.home), flagged, self._recovered)
