"""The log enclave's work: calibrations, audits, confirmations and re-audits."""

import logging

from enclave.audit.confirmation import answer_confirmation, answer_reaudit
from enclave.audit.intake import read_preamble, read_samples
from enclave.audit.scorer import scorers_of
from enclave.audit.scoring import answer_audit, answer_calibration
from enclave.detectors.registry import make_detector
from enclave.runtime.base import Runtime
from enclave.work import Answered, Session
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.report import Audit, Report
from sentinel_core.errors import DamagedFileError, InputError, VerificationError
from sentinel_core.v1 import enclave_pb2 as wire

logger = logging.getLogger("enclave")


class AuditHandler:
    def __init__(self, session: Session, runtime: Runtime) -> None:
        if session.request.traits.enclave != "log":
            raise InputError("this is the log enclave; an inspection needs the inspection enclave")
        self._session, self._baselines = session, runtime.baselines
        self._held: dict[str, bytes] = {}
        self.ready = wire.Ready()
        for name in [target.baseline for target in session.request.targets if target.baseline]:
            try:
                if data := self._baselines.load(name):
                    self._held[name] = data
                else:
                    self.ready.wanted.add(id=name)
            except DamagedFileError as error:
                logger.error("%s; asking the provider for its copy", error)
                self.ready.wanted.add(id=name, damaged=True)

    def answer(self, reader: Reader) -> Answered:
        session, wanted = self._session, self.ready.wanted
        request, digest = session.request, session.signed_request.digest
        preamble = read_preamble(reader, request)
        if len(preamble.baseline_sizes) != len(wanted):
            raise InputError("the provider did not supply the baselines that the enclave lacks")
        supplied = {
            each.id: reader.take(size)
            for each, size in zip(wanted, preamble.baseline_sizes, strict=True)
        }

        if request.kind == "calibrate":
            detector = make_detector(request.targets[0].detector, request.targets[0].profile)
            samples = read_samples(reader, preamble.samples, request, [detector])
            result, new = answer_calibration(request, detector, samples, preamble.baseline_salt)
            self._baselines.store(new)
            return Answered(result, private=new)

        scorers, earlier = scorers_of(request, self._held | supplied), None
        if session.follows:
            earlier = Bundle.parse(reader.take(preamble.earlier_size), "the earlier report")
            audit = answer_confirmation(
                request, digest, scorers, _audit_in(earlier, session), reader
            )
        elif request.finding:
            audit = answer_reaudit(request, digest, scorers, request.finding, reader)
        else:
            detectors = [scorer.detector for scorer in scorers]
            samples = read_samples(reader, preamble.samples, request, detectors)
            audit = answer_audit(request, scorers, samples)
        for recovered in supplied.values():
            self._baselines.store(recovered)
        return Answered(audit, earlier=earlier)


def _audit_in(earlier: Bundle, session: Session) -> Audit:
    """Whether a real enclave signed it is for the verifier to say, who gets it in the bundle."""
    report = earlier.report.verify(Report, [earlier.report.signer])
    found = (earlier.report.digest, report.request_digest, report.kind)
    expected = (session.follows, session.signed_request.digest, session.request.kind)
    if found != expected or not isinstance(report.result, Audit):
        raise VerificationError("the report to confirm is not an audit of this request")
    return report.result
