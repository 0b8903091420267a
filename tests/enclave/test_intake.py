"""A provider whose client is broken or dishonest, but whose stream is authentic."""

import tracemalloc
from itertools import islice, repeat

import pytest

from provider_client.requests.selection import LogSelection
from sentinel_core.crypto import cipher, stream
from sentinel_core.crypto.stream import Segment
from sentinel_core.errors import InputError, RefusedError
from sentinel_core.v1 import log_pb2
from tests.support.logs import make_logs, profile_of


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda parts: [*parts[:-1], parts[-1][:-4]], "does not fit its profile"),
        (lambda parts: [*parts, b"1234"], "does not fit its profile"),
        (lambda parts: [parts[0], parts[1][:-256], *parts[2:]], "does not fit"),
        (lambda parts: parts[:-2], "ends inside"),
        (lambda parts: [*parts[2:4], *parts[:2], *parts[4:]], "not the prompt and seed"),
        (lambda parts: [b"\xff\xff\xff\xff\x7f", *parts], "malformed"),
        (lambda parts: [cipher.framed(log_pb2.SampleHeader(seed=1))], "no salt"),
    ],
)
def test_a_stream_that_breaks_the_format_is_refused(calibrated, monkeypatch, change, cause):
    genuine = LogSelection.plaintext

    def changed(*args):
        parts = genuine(*args)
        return change([p.open(None) if isinstance(p, Segment) else p for p in parts])

    monkeypatch.setattr(LogSelection, "plaintext", changed)
    with pytest.raises(RefusedError, match=cause):
        calibrated.provider.submit(calibrated.challenge())
    assert not calibrated.auditor.receive().reports


def test_memory_does_not_grow_with_the_logs(world):
    profile = profile_of(shape=(4, 64, 32))
    world.describe(profile)
    world.calibrate(make_logs(50, 1, profile), profile)
    logs = make_logs(5, 2, profile) * 60
    world.serve(logs, profile=profile)
    world.connect(world.wire.enclave)  # the wire would keep a recording
    tracemalloc.start()
    try:
        assert world.audit_traffic().verified.audit.coverage == 1
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < sum(log.prediction.nbytes for log in logs) / 10


def test_a_stream_of_nothing_cannot_go_on_for_ever():
    endless = stream.to_frames(bytes(32), repeat(Segment.of(b"")))
    with pytest.raises(InputError, match="more padding than content"):
        list(islice(stream.from_frames(bytes(32), endless), 100))
