"""Reads the logs that the nonce draws from an earlier audit, and checks each."""

import logging
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from enclave.detectors.registry import make_detector
from inspection_enclave.model.building import build_pipeline
from inspection_enclave.model.receiving import ReceivedModel, receive_model
from inspection_enclave.model.shipment import read_blob
from inspection_enclave.replay.comparing import Outcome, ReplayedLog, compare
from inspection_enclave.replay.escape import FORGED_SHARE, escape_chance
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.inspection import InspectionOrder, ReplayOrder
from sentinel_core.documents.report import Audit, Replayed, result_digest
from sentinel_core.documents.request import Request, Target, open_request
from sentinel_core.documents.signing import Signed
from sentinel_core.encoding import decode
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.limits import LIMITS
from sentinel_core.logs.log import Log, log_digest, read_log
from sentinel_core.logs.prompt import SALT_BYTES, commitment, is_shortened, main_text, prompt_texts
from sentinel_core.v1.inspection_pb2 import Resent
from sentinel_diffusion.embedding import embed

logger = logging.getLogger("enclave")
# Between unit vectors that two CPUs computed in float32.
_EMBEDDING_TOLERANCE = 1e-3


class Replay:
    def __init__(
        self, request: Request, order: InspectionOrder, model: ReceivedModel, reader: Reader
    ) -> None:
        assert order.replay
        self._order = order
        self._model, self._reader = model, reader
        self._audited, self._audit = _read_audit(reader, request, order.replay)
        self._extents = [make_detector(t.detector, t.profile).extent for t in self._audited.targets]
        self._encoders: dict[str, dict[str, Any]] = {}
        room = LIMITS.weights_bytes - model.shipment.tensor_bytes
        for digest in self._audited.encoders:
            encoder = receive_model(reader, digest, room)
            self._encoders[digest] = encoder.components
            room -= encoder.shipment.tensor_bytes
        self._pipes: dict[int, Any] = {}
        self._checks = self._from_seed = 0

    def run(self) -> Replayed:
        checked = self._audit.checked()
        drawn = self._order.drawn_samples(checked)
        outcomes = Counter(self._read_and_check(position) for position in drawn)
        calls = max(extent.calls for extent in self._extents)
        later_steps = (len(self._order.drawn_steps(0, calls)) - 1) / (calls - 1)
        # A provider who withholds logs has chosen the rest, so these say nothing of the others.
        random = 0 if outcomes["unchecked"] else len(drawn)
        return Replayed(
            drawn=len(drawn),
            matched=outcomes["matched"],
            mismatched=outcomes["mismatched"],
            unchecked=outcomes["unchecked"],
            from_seed=self._from_seed,
            checks=self._checks,
            forged_share=FORGED_SHARE,
            escape_chance=escape_chance(len(checked), random, caught=1),
            escape_chance_one_step=escape_chance(len(checked), random, caught=later_steps),
        )

    def _read_and_check(self, position: int) -> Outcome:
        sample, header = self._audit.samples[position], self._reader.message(Resent)
        if len(header.salt) != SALT_BYTES:
            return "unchecked"
        index = sample.target or 0
        target, extent = self._audited.targets[index], self._extents[index]
        log = read_log(self._reader, target.profile, replace(extent, sample=True), header.condition)
        seed = header.seed if header.HasField("seed") else None
        found = (
            commitment(header.salt, header.prompt, seed),
            log_digest(header.salt, extent.cut(log)),
        )
        if found != (sample.commitment, sample.log_digest):
            return "mismatched"
        sampler = target.profile.repeatable_sampler
        try:
            if sampler is None or is_shortened(header.prompt):
                return "unchecked"
            if not self._embedding_matches(target, header.prompt, log):
                return "mismatched"
            steps = self._order.drawn_steps(position, extent.calls)
            seeded = bool(self._audited.trials)
            subject = ReplayedLog(
                log, prompt_texts(header.prompt), seed, seeded, steps, extent.sample
            )
            if index not in self._pipes:
                model = self._model
                self._pipes[index] = build_pipeline(sampler, model.shipment, model.components)
            pipe = self._pipes[index]
            comparison = compare(pipe, target.profile, sampler, subject, self._order.seed("replay"))
        except BaseException as error:
            # A panic in tokenizers is no Exception. Any message may quote the prompt.
            logger.warning("a log could not be replayed: %s", type(error).__name__)
            return "unchecked"
        self._checks += len(steps)
        self._from_seed += comparison.from_seed
        return comparison.outcome

    def _embedding_matches(self, target: Target, prompt: bytes, log: Log) -> bool:
        """With the embedding of what a backdoor draws, its log would look honest."""
        if target.detector.encoder is None:
            return log.condition is None
        encoder = self._encoders[target.detector.encoder]
        (expected,) = embed(encoder["model"], encoder["tokenizer"], [main_text(prompt)])
        return (
            log.condition is not None
            and log.condition.shape == expected.shape
            and bool(np.linalg.norm(log.condition - expected) <= _EMBEDDING_TOLERANCE)
        )


def _read_audit(reader: Reader, request: Request, order: ReplayOrder) -> tuple[Request, Audit]:
    """The auditor verified that report, and pins its content, so no signature is needed here."""
    what = "the audit's request"
    signed = decode(read_blob(reader, LIMITS.request_bytes, what), Signed, what)
    what = "the audit's result"
    audit = decode(read_blob(reader, LIMITS.parcel_bytes, what), Audit, what)
    if (signed.digest, result_digest(audit)) != (order.request_digest, order.result_digest):
        raise VerificationError("the audit that came is not the one that the request names")
    audited = open_request(signed, [request.auditor])
    if (audited.provider, audited.model_digest) != (request.provider, request.model_digest):
        raise InputError("the audit to replay is of another provider or model")
    if not audited.traits.audits_logs or not (audit.fits(audited) and audit.checked()):
        raise InputError(
            "only a challenge or an audit of traffic with checked logs can be replayed"
        )
    return audited, audit
