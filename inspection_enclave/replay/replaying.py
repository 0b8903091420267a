"""Reads the logs that the nonce draws from an earlier audit, and checks each."""

import logging
import math
from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from enclave.admission import TimeLimitError
from enclave.detectors.registry import make_detector
from inspection_enclave.model.building import build_pipeline
from inspection_enclave.model.receiving import ReceivedModel, receive_model
from inspection_enclave.model.shipment import read_blob
from inspection_enclave.replay.comparing import Outcome, ReplayedLog, compare
from inspection_enclave.replay.escape import escape_chance
from inspection_enclave.replay.tuning import REPLAY_TUNING
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.inspection import InspectionOrder, ReplayOrder
from sentinel_core.documents.report import Audit, Replayed, result_digest
from sentinel_core.documents.request import Request, Target, open_request
from sentinel_core.documents.signing import Signed
from sentinel_core.encoding import decode
from sentinel_core.errors import InputError, TransportError, VerificationError
from sentinel_core.limits import GIB, LIMITS
from sentinel_core.logs.log import Log, log_digest, read_log
from sentinel_core.logs.prompt import (
    SALT_BYTES,
    commitment,
    is_shortened,
    main_text,
    other_inputs,
    prompt_embeddings,
    prompt_texts,
)
from sentinel_core.v1.inspection_pb2 import Resent
from sentinel_diffusion.embedding import embed

logger = logging.getLogger("enclave")


class Replay:
    def __init__(
        self,
        request: Request,
        order: InspectionOrder,
        model: ReceivedModel,
        reader: Reader,
        room: int = LIMITS.weights_bytes,
    ) -> None:
        assert order.replay
        self._order = order
        self._model, self._reader = model, reader
        self._audited, self._audit = _read_audit(reader, request, order.replay)
        self._extents = [make_detector(t.detector, t.profile).extent for t in self._audited.targets]
        self._encoders: dict[str, dict[str, Any]] = {}
        room = room - model.shipment.tensor_bytes
        for digest in self._audited.encoders:
            encoder = receive_model(reader, digest, room)
            self._encoders[digest] = encoder.components
            room -= encoder.shipment.tensor_bytes
        self._pipes: dict[int, Any] = {}
        self._checks = self._from_seed = 0
        drawn = order.drawn_samples(self._audit.checked())
        profiles = [
            self._audited.targets[self._audit.samples[each].target or 0].profile for each in drawn
        ]
        size = sum(2 * each.calls * each.frame_bytes for each in profiles)
        if size > room:
            raise InputError(
                f"the logs to replay take {size / GIB:.1f} GiB, and beside the weights the enclave "
                f"has room for {room / GIB:.1f}; ask for fewer samples"
            )
        self._logs = [self._read(position) for position in drawn]

    def run(self) -> Replayed:
        checked = self._audit.checked()
        drawn = self._order.drawn_samples(checked)
        outcomes = Counter(map(self._check, drawn, self._logs))
        forged = math.ceil(REPLAY_TUNING.forged_share * len(checked))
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
            forged_share=REPLAY_TUNING.forged_share,
            escape_chance=escape_chance(len(checked), random, forged=forged, caught=1),
            escape_chance_one_step=escape_chance(
                len(checked), random, forged=forged, caught=later_steps
            ),
        )

    def _read(self, position: int) -> tuple[Resent, Log] | None:
        header, index = self._reader.message(Resent), self._audit.samples[position].target or 0
        if len(header.salt) != SALT_BYTES:
            return None
        profile, extent = self._audited.targets[index].profile, self._extents[index]
        extent = replace(extent, sample=True)
        return header, read_log(self._reader, profile, extent, header.condition)

    def _check(self, position: int, resent: tuple[Resent, Log] | None) -> Outcome:
        if resent is None:
            return "unchecked"
        (header, log), sample = resent, self._audit.samples[position]
        index = sample.target or 0
        target, extent = self._audited.targets[index], self._extents[index]
        seed = header.seed if header.HasField("seed") else None
        found = (
            commitment(header.salt, header.prompt, seed),
            log_digest(header.salt, extent.cut(log)),
        )
        if found != (sample.commitment, sample.log_digest):
            return "mismatched"
        sampler = target.profile.repeatable_sampler
        try:
            if (
                sampler is None
                or is_shortened(header.prompt)
                or other_inputs(header.prompt)
                or prompt_embeddings(header.prompt)
            ):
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
        except (TimeLimitError, TransportError):
            raise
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
            and bool(np.linalg.norm(log.condition - expected) <= REPLAY_TUNING.embedding_tolerance)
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
