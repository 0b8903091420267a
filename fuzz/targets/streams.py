"""What lies behind encryption: inputs are the plaintext, as a hostile provider's would be."""

import os

from msgspec.structs import replace

from fuzz.targets import Target
from fuzz.targets.rig import CALIBRATION_SAMPLES, PROMPT, SALT, Rig, preamble
from provider_client.spool.file import Entry, Label, OpenEntry, file_content
from sentinel_core.crypto import cipher, stream
from sentinel_core.crypto.cipher import Reader, framed
from sentinel_core.documents.exchange.declaration import Addition, Declaration, Traffic
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.request import Finding, Suspicion
from sentinel_core.documents.withheld import withhold
from sentinel_core.encoding import encode
from sentinel_core.errors import DamagedFileError
from sentinel_core.limits import KIB
from sentinel_core.logs.log import Extent
from sentinel_core.logs.prompt import commitment
from sentinel_core.v1 import enclave_pb2 as wire
from sentinel_core.v1 import log_pb2
from tests.support.logs import make_logs, profile_of
from tests.support.reports import MODEL, audit_of, sample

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
    rerun = rig.sample(rig.probed, rerun=True, own_target=1) + rig.run(tiles)
    sessions, seeds = zip(
        (
            rig.session(notary.traffic(targets=rig.targets)),
            preamble(3) + rig.sample(tiles) + rig.sample(tnc, index=1) + omitted,
        ),
        (
            rig.session(replace(notary.challenge(["boot"]), targets=(tnc,))),
            preamble(1) + rig.sample(tnc, prompt=PROMPT, seed=7),
        ),
        (rig.session(notary.traffic(targets=(rig.probed, tiles))), preamble(1) + rerun),
        (reaudit, preamble(0) + rig.examination(tiles, reaudit.signed_request.digest)),
        strict=True,
    )
    return Target(
        lambda data: rig.answer(sessions[sum(data[:1]) % len(sessions)], data[1:]),
        [bytes([number]) + seed for number, seed in enumerate(seeds)],
    )


def _with_fixed_parts(rig, cases):
    """The first byte chooses a case: a session, and what comes before, as and after the input."""

    def parse(data):
        session, before, _, after = cases[sum(data[:1]) % len(cases)]
        return rig.answer(session, before + data[1:] + after)

    return Target(parse, [bytes([number]) + case[2] for number, case in enumerate(cases)])


def calibration_stream(folder):
    """The input is the preamble and two samples. The others stay, so that a fit is reached."""
    rig, cases = Rig(folder), []
    for target in (*rig.targets, rig.probed):
        request, (first, second, *others) = rig.calibration(target)
        start = preamble(request.samples, Declaration(trigger_words=("sks",)))
        cases.append((rig.session(request), b"", start + first + second, b"".join(others)))
    return _with_fixed_parts(rig, cases)


def addition_stream(folder):
    """An audit of traffic that calibrates a new model. The input is its preamble."""
    rig = Rig(folder)
    order, samples = rig.calibration(rig.targets[1])
    signed = rig.session(order).signed_request
    session = rig.session(rig.notary.traffic(targets=rig.targets[1:], calibration=signed.digest))
    target = replace(order.targets[0], model=ModelParts(MODEL, (MODEL,)))
    declared = Declaration(
        traffic=Traffic(served=2, logged=1),
        additions=(Addition(target=target, samples=CALIBRATION_SAMPLES, trigger_words=("sks",)),),
    )
    start = preamble(1, declared, earlier_size=len(encode(signed)))
    rest = b"".join([encode(signed), *samples, rig.sample(target, index=1)])
    return _with_fixed_parts(rig, [(session, b"", start, rest)])


def confirmation_stream(folder):
    """The input is the examination, or the whole stream with the earlier report and its opening."""
    rig, cases = Rig(folder), []
    flag = replace(sample("awaited", 1), commitment=commitment(SALT, PROMPT, None))
    for target in (rig.targets[0], rig.probed):
        request = rig.notary.traffic(targets=(target,))
        audit, opening = withhold(audit_of(request, [flag, sample(), flag]), SALT)
        earlier = rig.notary.bundle(request, audit)
        session, attached = rig.session(request, earlier.report.digest), encode(earlier)
        sizes = {"earlier_size": len(attached), "opening_size": len(opening)}
        start = preamble(0, **sizes) + attached + opening
        repeat = framed(log_pb2.Reopened(prompt=PROMPT, salt=SALT))
        runs = rig.examination(target, session.signed_request.digest) + repeat
        cases += [(session, start, runs, b""), (session, b"", start + runs, b"")]
    return _with_fixed_parts(rig, cases)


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
