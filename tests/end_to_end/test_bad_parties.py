"""Whatever goes wrong on the wire, no report is made, and the same request still succeeds."""

import secrets
import socket

import msgspec
import pytest

from enclave.audit.baseline import Baseline
from provider_client.requests import protocol as provider_exchange
from provider_client.requests.planning.assignment import Assigner, Sample
from sentinel_core.crypto import hpke
from sentinel_core.documents.exchange.handshake import Consent, Invitation
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.request import Request
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.encoding import decode, encode
from sentinel_core.errors import RefusedError, TransportError, VerificationError
from sentinel_core.v1 import enclave_pb2 as wire
from tests.support.logs import make_logs, prompts_of


def assert_nothing_lost(world, request):
    world.wire.repair()
    assert not world.auditor.receive().reports
    assert world.provider.submit(request).verified.audit.coverage == 1
    assert len(world.auditor.receive().reports) == 1


def with_frames(change):
    def tamper(frames):
        yield next(frames)
        yield next(frames)
        yield from change(list(frames))

    return tamper


def flip(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def first(chunk=lambda data: data, segments=lambda each: each):
    def change(frames):
        altered = chunk(frames[0].chunk), segments(list(frames[0].segments))
        return [wire.ExchangeRequest(chunk=altered[0], segments=altered[1]), *frames[1:]]

    return change


TAMPERINGS = {
    "last frame cut": lambda f: f[:-1],
    "all cut": lambda f: [],
    "reordered": lambda f: [f[1], f[0], *f[2:]],
    "frame repeated": lambda f: [f[0], *f],
    "extended": lambda f: [*f, wire.ExchangeRequest(chunk=b"more")],
    "end cut": lambda f: [
        *f[:-1],
        wire.ExchangeRequest(chunk=f[-1].chunk[:-1], segments=f[-1].segments),
    ],
    "bit flipped": first(chunk=lambda data: flip(data, 100)),
    "segment altered": first(segments=lambda s: [flip(s[0], 100), *s[1:]]),
    "segment cut": first(segments=lambda s: [s[0][:-1], *s[1:]]),
    "segment emptied": first(segments=lambda s: [b"", *s[1:]]),
    "segments swapped": first(segments=lambda s: [s[1], s[0], *s[2:]]),
    "segment dropped": first(segments=lambda s: s[:-1]),
    "segment added": first(segments=lambda s: [*s, s[0]]),
    "segment added at the end": lambda f: [*f, wire.ExchangeRequest(chunk=b"", segments=[b"1"])],
}


def test_a_tampered_stream_gives_no_report(calibrated, subtests):
    request = calibrated.challenge(make_logs(130, 2))
    for name, change in TAMPERINGS.items():
        calibrated.wire.to_enclave = with_frames(change)
        with subtests.test(name), pytest.raises(RefusedError, match="cut, reordered or altered"):
            calibrated.provider.submit(request)
    assert_nothing_lost(calibrated, request)


def test_a_host_that_spoils_a_segment_cannot_have_its_sample_left_out(calibrated):
    calibrated.serve(make_logs(30, 2))
    request = calibrated.auditor.request_traffic(calibrated.offer).path
    calibrated.wire.to_enclave = with_frames(TAMPERINGS["segment altered"])
    with pytest.raises(RefusedError, match="altered"):
        calibrated.provider.submit(request)
    assert sum(frame.HasField("hello") for frame in calibrated.wire.sent) == 1
    assert_nothing_lost(calibrated, request)


def test_a_recorded_stream_cannot_be_sent_again(calibrated):
    calibrated.provider.submit(calibrated.challenge())
    recording = list(calibrated.wire.sent)
    calibrated.auditor.receive()
    *_, last = calibrated.wire.enclave.exchange(iter(recording))
    assert "replayed" in last.refusal
    assert not calibrated.auditor.receive().reports


def test_a_recorded_greeting_gets_no_opening(calibrated):
    calibrated.provider.submit(calibrated.challenge())
    old_greeting = calibrated.wire.received[0]
    request = calibrated.challenge()
    calibrated.wire.sent.clear()
    calibrated.wire.to_client = lambda replies: (old_greeting for _ in replies)
    with pytest.raises(VerificationError, match="replay"):
        calibrated.provider.submit(request)
    assert [frame.WhichOneof("step") for frame in calibrated.wire.sent] == ["hello"]


def test_a_host_cannot_put_its_own_key_in_the_greeting(calibrated, tmp_path):
    host = Identity.create(tmp_path / "host", "provider")

    def substitute(replies):
        reply = next(replies)
        own_key = hpke.UnwrappingKey(secrets.token_bytes(hpke.SEED_BYTES)).public
        forged = Invitation(nonce=calibrated.wire.sent[0].hello, exchange_key=own_key)
        reply.greeting.signed_invitation = encode(sign(forged, host.signing_key))
        yield reply

    calibrated.wire.to_client = substitute
    with pytest.raises(VerificationError, match="not trusted"):
        calibrated.provider.submit(calibrated.challenge())
    assert len(calibrated.wire.sent) == 1


def change_opening(monkeypatch, change):
    """Acts as someone who has learnt an opening's content and wraps a changed one."""
    wrap = hpke.wrap

    def changed(plaintext, public, context):
        if context == hpke.OPENING:
            opening = wire.Opening.FromString(plaintext)
            change(opening)
            plaintext = opening.SerializeToString()
        return wrap(plaintext, public, context)

    monkeypatch.setattr(provider_exchange.hpke, "wrap", changed)


def test_a_swapped_request_is_refused(calibrated, monkeypatch):
    request, other = calibrated.challenge(), Signed.load(calibrated.challenge())
    change_opening(monkeypatch, lambda opening: setattr(opening, "signed_request", encode(other)))
    with pytest.raises(RefusedError, match="request was swapped"):
        calibrated.provider.submit(request)
    monkeypatch.undo()
    assert_nothing_lost(calibrated, request)


def test_a_consent_does_not_cover_another_stream_key(calibrated, monkeypatch):
    change_opening(monkeypatch, lambda opening: setattr(opening, "stream_key", bytes(32)))
    with pytest.raises(RefusedError, match="another stream"):
        calibrated.provider.submit(calibrated.challenge())


def test_the_auditor_cannot_consent_for_the_provider(calibrated, monkeypatch):
    def resign(opening):
        signed = decode(opening.signed_consent, Signed, "")
        consent = signed.verify(Consent, [signed.signer])
        opening.signed_consent = encode(sign(consent, calibrated.auditor.identity.signing_key))

    change_opening(monkeypatch, resign)
    with pytest.raises(RefusedError, match=r"consent is signed by key .* not trusted"):
        calibrated.provider.submit(calibrated.challenge())


def test_a_request_under_a_wrong_key_is_not_answered(calibrated, tmp_path):
    path = calibrated.challenge()
    signed, stranger = Signed.load(path), Identity.create(tmp_path / "stranger", "auditor")
    request = msgspec.structs.replace(
        signed.verify(Request, [signed.signer]), auditor=stranger.card.key
    )
    path.write_bytes(encode(sign(request, stranger.signing_key)))
    with pytest.raises(VerificationError, match="not trusted"):
        calibrated.provider.submit(path)
    assert not calibrated.wire.sent


@pytest.mark.parametrize(("role", "other"), [("provider", 1), ("auditor", 0)])
def test_a_party_that_the_operator_did_not_admit_is_refused(calibrated, role, other):
    request = calibrated.challenge()
    calibrated.cards = [calibrated.cards[other]]
    calibrated.restart_enclave()
    with pytest.raises(RefusedError, match=f"not admitted the {role}"):
        calibrated.provider.submit(request)


def test_a_hardware_policy_sends_a_simulated_enclave_only_a_nonce(world):
    request = world.calibration()
    world.edit_policy(
        "provider", "[simulated]\nmeasurements = []", f'[sgx]\nmeasurements = ["{"a" * 64}"]'
    )
    with pytest.raises(VerificationError, match="simulated"):
        world.provider.submit(request)
    assert [len(frame.SerializeToString()) for frame in world.wire.sent] == [34]


def test_a_measurement_outside_the_policy_gets_no_log(world):
    request = world.calibration()
    world.edit_policy("provider", "measurements = []", f'measurements = ["{"a" * 64}"]')
    with pytest.raises(VerificationError, match=r"measurement \w+ is not in the policy"):
        world.provider.submit(request)
    assert len(world.wire.sent) == 1


def test_an_enclave_that_is_down_loses_nothing(calibrated):
    request = calibrated.challenge()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        calibrated.connect(f"127.0.0.1:{unused.getsockname()[1]}")
        with pytest.raises(TransportError, match="cannot reach"):
            calibrated.provider.submit(request)
        with pytest.raises(TransportError, match="cannot reach"):
            calibrated.auditor.receive()
    calibrated.connect(calibrated.wire)
    assert_nothing_lost(calibrated, request)


def lose_outcome(replies):
    return (reply for reply in replies if not reply.HasField("outcome"))


@pytest.mark.parametrize("kind", ["calibration", "challenge"])
def test_a_retry_after_a_lost_answer_is_no_conflict(world, kind):
    if kind == "challenge":
        world.calibrate()
    request = getattr(world, kind)()
    world.wire.to_client = lose_outcome
    with pytest.raises(TransportError):
        world.provider.submit(request)
    world.wire.repair()
    world.restart_enclave()
    world.provider.submit(request)
    world.auditor.receive()
    assert world.auditor.status()[-1].results == ["clean" if kind == "challenge" else "calibrated"]


def test_a_provider_that_tries_again_with_other_logs_shows_as_a_conflict(calibrated):
    request = calibrated.challenge(make_logs(30, 3, spike_at=4))
    calibrated.wire.to_client = lose_outcome
    with pytest.raises(TransportError):
        calibrated.provider.submit(request)
    calibrated.wire.repair()
    calibrated.provider.import_answer(calibrated.trajectory_file(make_logs(30, 2)), request=request)
    calibrated.provider.submit(request)
    calibrated.auditor.receive()
    standing = calibrated.auditor.status()[-1]
    assert (standing.state, sorted(standing.results)) == ("conflict", ["clean", "suspect"])
    assert len({path.read_bytes() for path in standing.reports}) == 2


def test_a_recorded_claim_collects_nothing(calibrated):
    calibrated.auditor.receive()
    recording = list(calibrated.wire.sent)
    calibrated.provider.submit(calibrated.challenge())
    _, reply = calibrated.wire.enclave.collect(iter(recording))
    assert "replayed" in reply.refusal


def test_a_relay_cannot_make_the_auditor_drop_a_report_unseen(calibrated):
    calibrated.provider.submit(calibrated.challenge())
    calibrated.auditor.receive()
    (old,) = [reply for reply in calibrated.wire.received if getattr(reply, "parcel", None)]
    calibrated.provider.submit(calibrated.challenge(make_logs(30, 3, spike_at=4)))
    calibrated.wire.to_client = lambda replies: (old if each.parcel else each for each in replies)
    calibrated.auditor.receive()
    calibrated.wire.repair()
    calibrated.auditor.receive()
    assert calibrated.auditor.status()[-1].state == "suspect"


def test_a_retry_on_a_replica_with_another_cpu_is_no_conflict(world, monkeypatch):
    request, genuine = world.calibration(), Baseline.to_bytes

    def rounded_otherwise(baseline):
        nudged = {name: value * (1 + 1e-15) for name, value in baseline.parameters.items()}
        return genuine(Baseline(baseline.header, nudged))

    world.wire.to_client = lose_outcome
    with monkeypatch.context() as patch:
        patch.setattr(Baseline, "to_bytes", rounded_otherwise)
        with pytest.raises(TransportError):
            world.provider.submit(request)
    world.wire.repair()
    world.provider.submit(request)
    assert (
        len({each.calibration.baseline for each in world.auditor.receive().reports.values()}) == 2
    )
    assert world.auditor.status()[-1].state == "calibrated"
    assert world.provider.submit(world.challenge()).verified.audit.verdict == "clean"


def test_a_retry_that_leaves_out_the_telling_logs_keeps_the_worse_verdict(calibrated):
    calibrated.serve(make_logs(400, 2) + make_logs(6, 3, spike_at=4), prompts_of(400) + ["x"] * 6)
    request = calibrated.auditor.request_traffic(calibrated.offer).path
    calibrated.wire.to_client = lose_outcome
    with pytest.raises(TransportError):
        calibrated.provider.submit(request)
    calibrated.wire.repair()
    for path in calibrated.provider.spool.traffic()[-6:]:
        path.write_bytes(b"")
    assert calibrated.provider.submit(request).verified.audit.verdict == "clean"
    calibrated.auditor.receive()
    assert calibrated.auditor.status()[-1].state == "incomplete"


def test_a_challenge_with_omitted_trials_is_not_clean(calibrated, monkeypatch):
    request = calibrated.challenge(make_logs(38, 2) + make_logs(2, 3, spike_at=4))
    genuine = Assigner.trials

    def without_the_last_two(*arguments):
        *kept, one, other = genuine(*arguments)
        return [*kept, *(Sample(each.prompt, each.seed, cause="no") for each in (one, other))]

    monkeypatch.setattr(Assigner, "trials", without_the_last_two)
    audit = calibrated.provider.submit(request).verified.audit
    assert (audit.verdict, audit.reason) == ("incomplete", "low_coverage")
