"""The log enclave's work on one request: a calibration, an audit, a confirmation or a re-audit.

1. Load the sealed baselines that the request pins, and ask the provider for those that are gone.
2. Read the provider's declaration, and the baselines that it supplies.
3. Answer the request from the rest of the stream.
4. Once the whole stream has proved authentic, seal the baselines that are new.
5. Withhold from a report on traffic what is for the provider alone.
"""

import hmac
import logging
from collections.abc import Sequence
from typing import assert_never

import msgspec
from msgspec.structs import replace

from enclave.audit.confirmation import answer_confirmation, answer_reaudit
from enclave.audit.intake import Block, read_preamble, read_samples
from enclave.audit.new_baseline import make_baseline
from enclave.audit.scorer import Scorer, scorer_of, scorers_of
from enclave.audit.scoring import answer_audit
from enclave.runtime.base import Runtime
from enclave.work import Answered, Session
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.detectors import revisions
from sentinel_core.documents.exchange.declaration import Addition
from sentinel_core.documents.report import Audit, Calibration, Report
from sentinel_core.documents.request import Request, open_request
from sentinel_core.documents.signing import Signed
from sentinel_core.documents.withheld import opened, withhold
from sentinel_core.encoding import decode, sha256
from sentinel_core.errors import DamagedFileError, InputError, VerificationError
from sentinel_core.limits import LIMITS
from sentinel_core.v1 import enclave_pb2 as wire

logger = logging.getLogger("enclave")


class AuditHandler:
    """The `Work` of the log enclave."""

    def __init__(self, session: Session, runtime: Runtime) -> None:
        if session.request.traits.enclave != "log":
            raise InputError("this is the log enclave; an inspection needs the inspection enclave")
        self._session, self._request, self._sealed = session, session.request, runtime.baselines
        self._baselines: dict[str, bytes] = {}
        self._new: list[bytes] = []
        # 1.
        self.ready = wire.Ready(revisions=revisions())
        for name in [target.baseline for target in session.request.targets if target.baseline]:
            try:
                if data := self._sealed.load(name):
                    self._keep(data)
                else:
                    self.ready.wanted.add(id=name)
            except DamagedFileError as error:
                logger.error("%s; asking the provider for its copy", error)
                self.ready.wanted.add(id=name, damaged=True)

    def answer(self, reader: Reader) -> Answered:
        # 2.
        self._reader = reader
        self._preamble, self._declared = read_preamble(reader, self._request)
        sizes, wanted = self._preamble.baseline_sizes, self.ready.wanted
        if len(sizes) < len(wanted):
            raise InputError("the provider did not supply the baselines that the enclave lacks")
        supplied = [reader.take(size) for size in sizes]
        for data, each in zip(supplied, wanted, strict=False):
            if sha256(data) != each.id:
                raise VerificationError(f"this is not baseline {each.id[:16]}: its hash differs")
        for data in supplied:
            self._keep(data)
        attached = reader.take(self._preamble.earlier_size)

        # 3.
        earlier = Bundle.parse(attached, "the earlier report") if self._session.follows else None
        result = self._confirmation(earlier) if earlier else self._result(attached)

        # 4.
        reader.finish()
        for data in (*supplied[: len(wanted)], *self._new):
            self._sealed.store(data)
        private = msgspec.msgpack.encode(self._new) if self._new else b""

        # 5.
        opening = b""
        if self._request.period and isinstance(result, Audit):
            salt = hmac.digest(self._preamble.baseline_salt, b"withheld statuses", "sha256")
            result, opening = withhold(result, salt)
        return Answered(result, private=private, earlier=earlier, opening=opening)

    def _result(self, attached: bytes) -> Calibration | Audit:
        request = self._request
        match request.kind:
            case "calibrate":
                return self._calibration()
            case "challenge" | "traffic":
                return self._audit(attached)
            case "reaudit":
                assert request.finding
                scorers = self._examining(scorers_of(request, self._baselines))
                digest = self._session.signed_request.digest
                return answer_reaudit(request, digest, scorers, request.finding, self._reader)
            case "inspect":
                raise AssertionError("refused before the stream began")
            case _:
                assert_never(request.kind)

    def _calibration(self) -> Calibration:
        samples, words = self._preamble.samples, self._declared.trigger_words
        first, *further = (
            self._calibrate(self._request, Addition(target=t, samples=samples, trigger_words=words))
            for t in self._request.targets
        )
        return replace(first, further=tuple(further))

    def _audit(self, signed_calibration: bytes) -> Audit:
        request = self._request
        scorers, calibrations = scorers_of(request, self._baselines), []
        if additions := self._declared.additions:
            order = self._calibration_request(signed_calibration, additions)
            for addition in additions:
                calibrations.append(self._calibrate(order, addition))
                target = replace(addition.target, baseline=calibrations[-1].baseline)
                scorers.append(scorer_of(request, target, self._new[-1]))
        block = Block(
            count=self._preamble.samples,
            layouts=[(each.target.profile, each.detector) for each in scorers],
            trials=request.trials,
            request_digest=self._session.signed_request.digest,
            trigger_words=[each.baseline.header.trigger_words for each in scorers],
        )
        traffic = self._declared.traffic if request.period else None
        audit = answer_audit(request, scorers, read_samples(self._reader, block), traffic)
        return replace(audit, calibrations=tuple(calibrations))

    def _confirmation(self, earlier: Bundle) -> Audit:
        opening = self._reader.take(self._preamble.opening_size)
        audit = opened(_audit_in(earlier, self._session), opening)
        digest = self._session.signed_request.digest
        scorers = self._examining(scorers_of(self._request, self._baselines, audit.added))
        return answer_confirmation(self._request, digest, scorers, audit, self._reader)

    def _calibrate(self, order: Request, what: Addition) -> Calibration:
        result, baseline = make_baseline(
            self._reader,
            order,
            what.target,
            samples=what.samples,
            trigger_words=what.trigger_words,
            word_salt=self._declared.word_salt,
            salt=self._preamble.baseline_salt,
            request_digest=self._session.signed_request.digest,
        )
        self._keep(baseline)
        self._new.append(baseline)
        return result

    def _calibration_request(self, data: bytes, additions: Sequence[Addition]) -> Request:
        """The request under which new models are calibrated, if it covers these additions."""
        request, signed = self._request, decode(data, Signed, "the calibration's request")
        if signed.digest != request.calibration:
            raise VerificationError("new models must be calibrated as the request says")
        order = open_request(signed, [request.auditor])
        if (order.kind, order.provider) != ("calibrate", request.provider):
            raise InputError("the request names no calibration of this provider")
        models = [request.model_of(each.target) for each in additions]
        if len(set(models)) != len(models) or set(models) & set(
            map(request.model_of, request.targets)
        ):
            raise InputError("the provider adds a model that already has a baseline")
        if len(request.targets) + len(additions) > LIMITS.targets:
            raise InputError(f"an audit covers at most {LIMITS.targets} models and profiles")
        detectors = [each.detector for each in order.targets]
        for each in additions:
            if each.target.detector not in detectors or each.samples > (order.samples or 0):
                raise InputError("an added model's calibration is not the one that was asked for")
        return order

    def _examining(self, scorers: Sequence[Scorer]) -> Sequence[Scorer]:
        """Runs are sent by their position in a plan, so both sides must make the same plans."""
        for name in {each.target.detector.name for each in scorers}:
            theirs, ours = self._declared.revisions.get(name, 1), revisions()[name]
            if theirs != ours:
                raise InputError(
                    f"the provider has revision {theirs} of the detector {name}, and this enclave "
                    f"has revision {ours}; upgrade the older of the two"
                )
        return scorers

    def _keep(self, baseline: bytes) -> None:
        self._baselines[sha256(baseline)] = baseline
        if sum(map(len, self._baselines.values())) > LIMITS.baselines_bytes:
            raise InputError(f"the baselines are over the limit of {LIMITS.baselines_bytes} bytes")


def _audit_in(earlier: Bundle, session: Session) -> Audit:
    """Whether a real enclave signed it is for the verifier to say, who gets it in the bundle."""
    report = earlier.report.verify(Report, [earlier.report.signer])
    found = (earlier.report.digest, report.request_digest, report.kind)
    expected = (session.follows, session.signed_request.digest, session.request.kind)
    if found != expected or not isinstance(report.result, Audit):
        raise VerificationError("the report to confirm is not an audit of this request")
    return report.result
