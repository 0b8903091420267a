"""The inspection enclave's work: one request, from the weights' arrival to the verdict."""

import gc
import logging
import threading

import diffusers
import transformers

from enclave.runtime.base import Runtime
from enclave.work import Answered, Session
from inspection_enclave.model.building import build_pipeline, require_runnable
from inspection_enclave.model.receiving import receive_model
from inspection_enclave.replay.replaying import Replay
from inspection_enclave.scan.run import scan
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.report import Inspection, InspectionReason, Replayed, Verdict
from sentinel_core.documents.scan import ScanResult
from sentinel_core.encoding import encode
from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS
from sentinel_core.v1 import enclave_pb2 as wire

# The size limit is for one model, and building a network changes hooks that all of torch shares.
_one_at_a_time = threading.Lock()


class InspectionHandler:
    def __init__(self, session: Session, runtime: Runtime) -> None:
        order = session.request.inspection
        if order is None or order.profile.sampler is None:
            raise InputError("this is the inspection enclave; audits of logs need the log enclave")
        require_runnable(order.profile.sampler)
        self._request, self._order, self._sampler = session.request, order, order.profile.sampler
        self.ready = wire.Ready()

    def answer(self, reader: Reader) -> Answered:
        # Their warnings quote prompts, such as the part that an encoder cuts off.
        for library in (diffusers, transformers):
            library.utils.logging.set_verbosity(logging.CRITICAL + 1)
        with _one_at_a_time:
            try:
                return self._answer(reader)
            finally:
                # Pipelines hold cycles, in which the weights would outlive their request.
                gc.collect()

    def _answer(self, reader: Reader) -> Answered:
        order = self._order
        model = receive_model(reader, self._request.model_digest, LIMITS.weights_bytes)
        pipe = build_pipeline(self._sampler, model.shipment, model.components)
        replayed = Replay(self._request, order, model, reader).run() if order.replay else None
        reader.finish()
        scanned, trigger = None, None
        if order.scan:
            scanned, trigger = scan(
                pipe, order.scan, seed=order.seed("scan"), shape=order.profile.shape
            )
        return Answered(conclude(scanned, replayed), private=encode(trigger) if trigger else b"")


def conclude(scan: ScanResult | None, replayed: Replayed | None) -> Inspection:
    scanned = scan.verdict if scan else None
    # The first that applies decides.
    rules: list[tuple[Verdict, InspectionReason | None, bool]] = [
        ("suspect", "replay_mismatch", bool(replayed and replayed.mismatched)),
        ("suspect", "noise_trigger", scanned == "suspect"),
        ("incomplete", "replay_incomplete", bool(replayed and replayed.unchecked)),
        ("incomplete", "scan_undecided", scanned == "incomplete"),
        ("clean", None, True),
    ]
    verdict, reason = next((verdict, reason) for verdict, reason, applies in rules if applies)
    return Inspection(verdict=verdict, reason=reason, scan=scan, replayed=replayed)
