"""What lies behind encryption: inputs are the plaintext, as a hostile provider's would be."""

import os

from msgspec.structs import replace

from enclave.audit.confirmation_plan import ConfirmationPlan
from fuzz.targets import Target
from fuzz.targets.rig import PROMPT, SALT, Rig, preamble
from provider_client.spool.file import Entry, Label, OpenEntry, file_content
from sentinel_core.crypto import cipher, stream
from sentinel_core.crypto.cipher import Reader, framed
from sentinel_core.documents.request import Finding, Suspicion
from sentinel_core.errors import DamagedFileError
from sentinel_core.limits import KIB
from sentinel_core.logs.log import Extent
from sentinel_core.logs.prompt import commitment
from sentinel_core.v1 import enclave_pb2 as wire
from sentinel_core.v1 import log_pb2
from tests.support.logs import make_logs, profile_of
from tests.support.reports import MODEL

_KEY = bytes(cipher.KEY_BYTES)


def stream_parts(folder):
    segment = stream.Segment.of(b"a tensor")
    flush = framed(wire.StreamPart(padding=bytes(16 * KIB)))

    def parse(data):
        chunk = b"".join(cipher.encrypt(_KEY, cipher.LOGS, [data, flush]))
        frame = wire.ExchangeRequest(chunk=chunk, segments=[segment.ciphertext])
        return list(stream.from_frames(_KEY, [frame]))

    parts = [{"plain": b"a header"}, {"segment_key": segment.key}, {"padding": bytes(4)}]
    return Target(parse, [b"".join(framed(wire.StreamPart(**part)) for part in parts)])


def log_stream(folder):
    """The first byte chooses the request."""
    rig = Rig(folder)
    notary, (tiles, tnc) = rig.notary, rig.targets
    omitted = framed(log_pb2.SampleHeader(salt=SALT, omission=log_pb2.OMISSION_OMITTED))
    finding = Finding(MODEL, (Suspicion(commitment(SALT, PROMPT, None), 0),))
    reaudit = rig.session(notary.request("reaudit", finding=finding, samples=1, targets=(tiles,)))
    runs = ConfirmationPlan(rig.scorer, reaudit.signed_request.digest, PROMPT).rule({}).needs
    log = rig.log(tiles)
    run = b"".join([framed(log_pb2.RunHeader(condition=log.condition_bytes())), *log.tensors()])
    opened = framed(log_pb2.Reopened(prompt=PROMPT, salt=SALT, runs=runs))
    sessions, seeds = zip(
        (
            rig.session(notary.traffic(targets=rig.targets)),
            preamble(3) + rig.sample(tiles) + rig.sample(tnc, index=1) + omitted,
        ),
        (
            rig.session(replace(notary.challenge(["boot"]), targets=(tnc,))),
            preamble(1) + rig.sample(tnc, prompt=PROMPT, seed=7),
        ),
        (reaudit, preamble(0) + opened + run * len(runs)),
        strict=True,
    )
    return Target(
        lambda data: rig.answer(sessions[sum(data[:1]) % len(sessions)], data[1:]),
        [bytes([number]) + seed for number, seed in enumerate(seeds)],
    )


def spool_entry(folder):
    """After a first byte of 0 comes a whole file, and after any other the plaintext of a header."""
    profile, damaged = profile_of(steps=4, shape=(1, 2, 2)), DamagedFileError()
    entry = Entry(Label(MODEL, profile, PROMPT, 7), make_logs(1, 0, profile)[0])
    start, *segments = file_content(entry, _KEY, b"")
    encrypted = Reader([start]).message(log_pb2.SpoolStart).header
    header = b"".join(cipher.decrypt(_KEY, b"", [encrypted], damaged))

    def parse(data):
        content = data[1:]
        if any(data[:1]):
            sealed = b"".join(cipher.encrypt(_KEY, b"", [content]))
            content = b"".join([framed(log_pb2.SpoolStart(header=sealed)), *segments])
        with os.fdopen(os.memfd_create("entry"), "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), content, 0)
            opened = OpenEntry(file, _KEY, b"", damaged)
            return opened.parts(Extent(2)), opened.log(Extent(3, sample=True, condition=True))

    return Target(parse, [b"".join([b"\0", start, *segments]), b"\1" + header])
