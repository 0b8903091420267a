"""The inspection enclave's work: one request, from the weights' arrival to the verdict.

1. Receives the model, and builds it once its digest has matched.
2. For a replay, receives the earlier report, and the logs that are drawn from it.
3. Reads the stream to its end before any long work, since a proxy drops an upload that stalls.
4. Replays the logs, and scans the model.
5. Concludes. A trigger that the scan found goes to the provider alone.
"""

import gc
import logging
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context

import diffusers
import transformers

from enclave.runtime.base import Runtime
from enclave.work import Answered, Session
from inspection_enclave.arithmetic import EnclaveArithmetic
from inspection_enclave.memory import room_in_bytes
from inspection_enclave.model.building import require_runnable
from inspection_enclave.model.receiving import receive_model
from inspection_enclave.replay.intake import receive_replay
from inspection_enclave.replay.replaying import replay
from inspection_enclave.scan.run import scan
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.report import Inspection, InspectionReason, Replayed, Verdict
from sentinel_core.documents.weights.scan import ScanResult
from sentinel_core.encoding import encode
from sentinel_core.errors import InputError
from sentinel_core.v1 import enclave_pb2 as wire

# All inspections run on this one thread. There is room for one model, and each thread that has run
# torch keeps a team of helpers, for which SGX has only so many slots.
_worker = ThreadPoolExecutor(1)


class InspectionHandler:
    """Answers one `inspect` request."""

    def __init__(self, session: Session, runtime: Runtime) -> None:
        order = session.request.inspection
        if order is None or order.profile.sampler is None:
            raise InputError("this is the inspection enclave; audits of logs need the log enclave")
        require_runnable(order.profile.sampler)
        self._request, self._order, self._sampler = session.request, order, order.profile.sampler
        self.ready = wire.Ready()

    def answer(self, reader: Reader) -> Answered:
        """Reads the provider's stream, and gives the result."""
        # Their warnings quote prompts, such as the part that an encoder cuts off.
        for library in (diffusers, transformers):
            library.utils.logging.set_verbosity(logging.CRITICAL + 1)
        try:
            return _worker.submit(copy_context().run, self._answer, reader).result()
        finally:
            # Pipelines hold cycles, in which the weights would outlive their request.
            gc.collect()

    def _answer(self, reader: Reader) -> Answered:
        order, room = self._order, room_in_bytes()
        model = receive_model(reader, self._request.model_digest, room)
        pipe = model.pipeline(self._sampler, model.components)
        logs = receive_replay(reader, self._request, order, model, room) if order.replay else None
        reader.finish()
        replayed = replay(order, logs) if logs else None
        scanned, trigger = None, None
        if order.scan:
            with EnclaveArithmetic():
                scanned, trigger = scan(
                    pipe, order.scan, seed=order.seed("scan"), shape=order.profile.shape
                )
        return Answered(conclude(scanned, replayed), private=encode(trigger) if trigger else b"")


def conclude(scan: ScanResult | None, replayed: Replayed | None) -> Inspection:
    """The verdict of an inspection, from the checks that were asked for."""
    scanned = scan.verdict if scan else None
    # The first that applies decides.
    rules: list[tuple[Verdict, InspectionReason | None, bool]] = [
        ("suspect", "replay_mismatch", bool(replayed and replayed.mismatched)),
        ("suspect", "noise_trigger", scanned == "suspect"),
        (
            "incomplete",
            "replay_incomplete",
            bool(replayed and replayed.unchecked > replayed.unreplayable),
        ),
        (
            "incomplete",
            "replay_partial",
            bool(replayed and replayed.unchecked + replayed.other_models),
        ),
        ("incomplete", "scan_undecided", scanned == "incomplete"),
        ("clean", None, True),
    ]
    verdict, reason = next((verdict, reason) for verdict, reason, applies in rules if applies)
    return Inspection(verdict=verdict, reason=reason, scan=scan, replayed=replayed)
