"""Reads all that a replay needs from the stream, before any of it is computed.

1. The request and the result to replay, which the inspection's request pins.
2. The prompt encoders and the further models that the drawn samples were made with.
3. The drawn samples' logs, for as long as they fit into the enclave's memory.
"""

from dataclasses import dataclass, replace

from inspection_enclave.model.receiving import ReceivedModel, receive_further_model, receive_model
from inspection_enclave.model.shipment import read_blob
from sentinel_core.crypto.cipher import Reader
from sentinel_core.documents.report import Audit, Calibration, result_digest
from sentinel_core.documents.request import Request, open_request
from sentinel_core.documents.signing import Signed
from sentinel_core.documents.weights.inspection import InspectionOrder, ReplayOrder
from sentinel_core.documents.weights.replay import Draw, Part, draw
from sentinel_core.documents.withheld import opened
from sentinel_core.encoding import decode
from sentinel_core.errors import InputError, VerificationError
from sentinel_core.limits import GIB, KIB, LIMITS
from sentinel_core.logs.log import Log, extent_of, read_log
from sentinel_core.logs.prompt import SALT_BYTES
from sentinel_core.v1.inspection_pb2 import Resent

# Roughly what Python needs around one log, so that tiny ones cannot come without end.
_OVERHEAD_BYTES = 4 * KIB


@dataclass(frozen=True, repr=False)
class ResentLog:
    """A log, with the prompt and the seed that the provider says it is from."""

    prompt: bytes
    seed: int | None
    log: Log


@dataclass(frozen=True, repr=False)
class ResentPart:
    """The logs behind one digest of the report, and the salt of their sample."""

    salt: bytes
    logs: list[ResentLog]


@dataclass(frozen=True, repr=False)
class Received:
    """A replay's inputs. A model or a part is missing or None if the provider no longer has it.

    `parts` is by the draw's index. `audited` is the request that the report answered.
    """

    audited: Request
    draw: Draw
    encoders: dict[str, ReceivedModel]
    models: dict[str, ReceivedModel]
    parts: dict[int, list[ResentPart | None]]


def receive_replay(
    reader: Reader, request: Request, order: InspectionOrder, model: ReceivedModel, room: int
) -> Received:
    """`room` is the most bytes that all may take, the inspected `model` included."""
    # 1.
    assert order.replay
    audited, result = _read_result(reader, request, order.replay)
    drawn = draw(order, request.model_digest, audited, result)
    if not drawn.samples:
        raise InputError("the report has no logs of the inspected model that can be replayed")

    # 2.
    memory = _Memory(room, room - model.size)
    encoders, models = {}, {request.model_digest: model}
    for digest in drawn.encoders:
        encoders[digest] = receive_model(reader, digest, memory.left)
        memory.take(encoders[digest].size)
    for digest in drawn.models_besides(request.model_digest):
        if further := receive_further_model(reader, digest, memory.left, model):
            models[digest] = further
            memory.take(further.size)

    # 3.
    parts = {
        index: [_read_part(reader, part, memory) for part in sample.parts]
        for index, sample in drawn.samples.items()
    }
    return Received(audited, drawn, encoders, models, parts)


@dataclass
class _Memory:
    room: int
    left: int

    def take(self, size: int) -> None:
        self.left -= size
        if self.left < 0:
            raise InputError(
                f"the enclave has room for {self.room / GIB:.1f} GiB, and the weights and the logs "
                "to replay take more; ask for fewer samples, or have it built with more memory"
            )


def _read_part(reader: Reader, part: Part, memory: _Memory) -> ResentPart | None:
    first = reader.message(Resent)
    if len(first.salt) != SALT_BYTES:
        return None
    if first.following and part.kind in ("log", "own_run"):
        raise InputError("the stream has several logs for a sample that had one")
    profile, detector = part.target.profile, part.target.detector
    # Each step is replayed from its logged sample. A probe follows from its prompt alone.
    extent = replace(extent_of(detector, profile), sample=detector.parent is None)
    size = (1 + extent.sample) * extent.calls * profile.frame_bytes + _OVERHEAD_BYTES
    logs = []
    for index in range(1 + first.following):
        header = reader.message(Resent) if index else first
        memory.take(size + header.ByteSize())
        seed = header.seed if header.HasField("seed") else None
        log = read_log(reader, profile, extent, header.condition)
        logs.append(ResentLog(header.prompt, seed, log))
    return ResentPart(first.salt, logs)


def _read_result(
    reader: Reader, request: Request, order: ReplayOrder
) -> tuple[Request, Audit | Calibration]:
    """The auditor verified that report, and pins its content, so no signature is needed here."""
    what = "the replayed request"
    signed = decode(read_blob(reader, LIMITS.request_bytes, what), Signed, what)
    what = "the replayed result"
    data = read_blob(reader, LIMITS.parcel_bytes, what)
    if signed.digest != order.request_digest:
        raise VerificationError("the request that came is not the one to replay")
    audited = open_request(signed, [request.auditor])
    result = (
        decode(data, Calibration, what)
        if audited.kind == "calibrate"
        else decode(data, Audit, what)
    )
    if result_digest(result) != order.result_digest:
        raise VerificationError("the result that came is not the one to replay")
    if audited.provider != request.provider:
        raise InputError("the report to replay is of another provider")
    opening = read_blob(reader, LIMITS.parcel_bytes, "the list of samples")
    if isinstance(result, Audit):
        result = opened(result, opening)
        if audited.inspection or not result.fits(audited):
            raise InputError("the result to replay does not answer its request")
    return audited, result
