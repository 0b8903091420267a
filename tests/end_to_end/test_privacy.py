"""A marker in a private prompt and in a log, followed through a real enclave process."""

import base64
import json
import shutil
import socket
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from msgspec.structs import replace

from provider_client.requests.earlier import expire_prompts
from sentinel_core.documents.withheld import opened
from sentinel_core.errors import RefusedError, VerificationError
from sentinel_host.process import EnclaveProcess
from tests.support.logs import make_logs, prompts_of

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
        for log in logs[:4]:
            log.prediction[3, 1] = np.nan
        world.serve(logs, prompts)
        with pytest.raises(RefusedError, match="56 usable") as refusal:
            world.provider.submit(calibration())
        for path in world.provider.spool.traffic()[:2]:
            path.unlink()
        world.serve(*marked(make_logs(2, 4)))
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
    test = verified.audit.count_tests[0]
    public = {verified.audit.coverage, test.false_alarm_rate, *test.sensitivity.values()}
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
        statuses = [sample.status for sample in audit.samples]
        return replace(audit, samples=statuses, withheld=None, traffic=None)

    assert seen_by_auditor("private") == seen_by_auditor("wrong")


def received(world):
    (verified,) = world.auditor.receive().reports.values()
    return verified


def test_the_auditor_learns_no_status_of_a_request_outside_a_finding(calibrated):
    calibrated.serve(make_logs(200, 2))
    own = calibrated.audit_traffic().verified.audit
    seen = received(calibrated).audit
    assert (own.verdict, bool(own.positions("flagged"))) == ("clean", True)
    assert {(each.status, each.window) for each in seen.samples} == {("checked", None)}
    assert [each.commitment for each in seen.samples] == sorted(s.commitment for s in own.samples)


def test_flags_that_accuse_by_their_number_do_not_show_their_place(calibrated):
    calibrated.serve(make_logs(40, 2) + make_logs(20, 3, spike_at=3))
    own = calibrated.audit_traffic().verified.audit
    seen = received(calibrated).audit
    assert len(seen.findings()) == len(own.findings()) >= 20
    assert not set(range(40, 60)) <= set(seen.findings())


def test_withheld_statuses_cannot_be_swapped_for_others(calibrated):
    calibrated.serve(make_logs(20, 3, spike_at=3))
    verified = calibrated.audit_traffic().verified
    with pytest.raises(VerificationError, match="not the statuses"):
        opened(verified.report.result, verified.opening.replace(b"flagged", b"clean", 1))


def test_sizes_tell_the_host_neither_a_verdict_nor_a_prompt_s_length(calibrated):
    def seen_by_host(logs, prompt):
        calibrated.serve(logs, prompts_of(len(logs), prompt))
        calibrated.wire.sent.clear()
        since = datetime.now(UTC) - timedelta(days=1)
        verdict = calibrated.audit_traffic(since=since).verified.audit.verdict
        outcome = calibrated.wire.received[-1].outcome
        (parcel,) = (calibrated.state / "outbox").glob("*/*")
        sizes = [frame.ByteSize() for frame in calibrated.wire.sent if frame.chunk]
        sizes += [len(outcome), parcel.stat().st_size]
        calibrated.auditor.receive()
        for path in calibrated.provider.spool.traffic():
            path.unlink()
        shutil.rmtree(calibrated.provider.spool.folder / "journal", ignore_errors=True)
        return verdict, sizes

    clean = seen_by_host(make_logs(20, 2), "a bag")
    suspect = seen_by_host(make_logs(20, 3, spike_at=3), "a much longer prompt")
    assert (clean[0], suspect[0]) == ("clean", "suspect")
    assert clean[1] == suspect[1]


def test_a_simulated_enclave_gets_no_segment_of_the_spool(calibrated):
    calibrated.serve(make_logs(3, 2))
    calibrated.audit_traffic()
    stored = b"".join(path.read_bytes() for path in calibrated.provider.spool.traffic())
    segments = [each for frame in calibrated.wire.sent for each in getattr(frame, "segments", ())]
    assert segments
    assert not any(each in stored for each in segments)


def test_a_calibration_on_traffic_confirms_no_guess_at_a_flagged_prompt(calibrated):
    calibrated.serve(make_logs(20, 3, spike_at=3), prompts_of(20, "private"))
    assert calibrated.audit_traffic().verified.audit.verdict == "suspect"
    since = datetime.now(UTC)
    calibrated.serve(make_logs(60, 4), prompts_of(2, "private") + prompts_of(58, "guess"))
    request = calibrated.auditor.request_calibration(
        calibrated.offer, traffic=True, samples=60, detector="tnc", since=since
    )
    result = calibrated.provider.submit(request.path).verified.calibration
    assert (result.samples, result.held_out) == (60, 50)


def test_flagged_prompts_expire_unless_an_open_finding_needs_them(calibrated):
    calibrated.serve(make_logs(200, 2))
    by_chance = calibrated.audit_traffic()
    calibrated.auditor.receive()
    calibrated.serve(make_logs(20, 3, spike_at=3))
    finding = calibrated.audit_traffic()
    assert by_chance.flagged
    provider = calibrated.provider

    def kept(days):
        expire_prompts(provider.ledger, provider.stored_answer, days)
        digests = (each.verified.report.request_digest for each in (by_chance, finding))
        return [provider.stored_answer(each).flagged for each in digests]

    assert kept(days=1) == [by_chance.flagged, finding.flagged]
    assert kept(days=1e-9) == [[], finding.flagged]
