"""A marker in a private prompt and in a log, followed through a real enclave process."""

import base64
import json
import socket
import threading
from contextlib import contextmanager, suppress

import numpy as np
import pytest
from msgspec.structs import replace

from sentinel_core.errors import RefusedError
from sentinel_host.process import EnclaveProcess
from tests.support.logs import make_logs

PROMPT_MARKER = b"Xq7-private-prompt-marker"
LOG_MARKER = b"Zk9?log?mar?ker?"  # as float32, four values near 1


@contextmanager
def tap(address):
    """A relay on loopback that keeps every byte of both directions."""
    seen = []

    def pump(source, sink):
        seen.append(record := bytearray())
        with suppress(OSError):
            while data := source.recv(1 << 16):
                record.extend(data)
                sink.sendall(data)
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    def accept():
        host, port = address.split(":")
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection((host, int(port)))
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=pump, args=pair, daemon=True).start()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"127.0.0.1:{listener.getsockname()[1]}", seen


def spellings(marker):
    """Raw, hex, and base64 at each alignment, also twice over, as in a bundle inside JSON."""

    def in_base64(data):
        return [base64.b64encode(b"..."[:shift] + data)[4:-4] for shift in range(3)]

    once = in_base64(marker)
    return [marker, marker.hex().encode(), *once, *(x for each in once for x in in_base64(each))]


def holds_marker(data):
    return any(each in data for each in spellings(PROMPT_MARKER) + spellings(LOG_MARKER))


def marked(logs):
    for log in logs:
        log.prediction[:, 0, 0, :4] = log.sample[:, 0, 0, :4] = np.frombuffer(LOG_MARKER, "<f4")
    return logs, [f"{PROMPT_MARKER.decode()} {id(log)}" for log in logs]


def test_the_search_would_find_a_leak(world):
    logs, prompts = marked(make_logs(1, 0))
    assert holds_marker(world.trajectory_file(logs).read_bytes())
    assert holds_marker(base64.b64encode(json.dumps({"prompt": prompts}).encode()))


def test_no_marker_leaves_the_provider_in_the_clear(world, sentinel):
    printed = []
    with (
        EnclaveProcess(
            state=world.state, listen="127.0.0.1:0", admitted=world.cards, log=printed.append
        ) as enclave,
        tap(enclave.started.address) as (address, on_the_wire),
    ):
        world.connect(address)

        def calibration():
            options = {"traffic": True, "samples": 60, "detector": "tnc"}
            return world.auditor.request_calibration(world.offer, **options).path

        logs, prompts = marked(make_logs(60, 1))
        logs[0].prediction[3, 1] = np.nan
        world.serve(logs, prompts)
        with pytest.raises(RefusedError, match="NaN") as refusal:
            world.provider.submit(calibration())
        world.provider.spool.traffic()[0].unlink()
        world.provider.submit(calibration())
        world.auditor.receive()

        world.serve(*marked(make_logs(20, 2, spike_at=3)))
        answer = world.audit_traffic()
        waiting = [path.read_bytes() for path in (world.state / "outbox").glob("*/*")]
        _, shown = sentinel(
            "auditor", "receive", "--home", world.auditor.home, "--enclave", address
        )

    assert shown["reports"][0]["verdict"] == "suspect"
    assert holds_marker(answer.flagged[-1].prompt)
    assert sum(map(len, on_the_wire)) > 100 * logs[0].prediction.nbytes
    assert waiting
    assert printed
    folders = (world.state, world.auditor.home, world.provider.home)
    files = [path.read_bytes() for each in folders for path in each.rglob("*") if path.is_file()]
    texts = [str(each).encode() for each in (printed, shown, refusal.value)]
    assert not any(map(holds_marker, [*on_the_wire, *waiting, *files, *texts]))


def test_a_report_holds_no_number_but_counts_and_timesteps(calibrated):
    calibrated.serve(make_logs(20, 2) + make_logs(20, 3, spike_at=3))
    verified = calibrated.audit_traffic().verified
    fractions = set()
    json.loads(verified.bundle.report.payload, parse_float=lambda text: fractions.add(float(text)))
    public = {verified.audit.coverage, verified.audit.count_tests[0].false_alarm_rate}
    assert fractions <= {*public, *verified.request.targets[0].profile.timestep}


def test_equal_prompts_and_logs_cannot_be_linked_in_a_report(calibrated):
    calibrated.serve(make_logs(1, 2) * 2, ["the same"] * 2)
    first, second = calibrated.audit_traffic().verified.audit.samples
    assert first.commitment != second.commitment
    assert first.log_digest != second.log_digest


def test_a_report_does_not_tell_whether_a_private_prompt_equals_a_guess(calibrated):
    def seen_by_auditor(guess):
        calibrated.serve(make_logs(5, 2), ["private", guess, "a", "b", "c"])
        audit = calibrated.audit_traffic().verified.audit
        calibrated.auditor.receive()
        return replace(audit, samples=[sample.status for sample in audit.samples])

    assert seen_by_auditor("private") == seen_by_auditor("wrong")
