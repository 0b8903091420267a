"""What one party sends another. Inputs get a valid signature or hash, as a hostile one would."""

import json
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from msgspec.structs import replace
from securesystemslib import dsse
from securesystemslib.signer import CryptoSigner

from auditor_client.reports.export import export_csv
from auditor_client.reports.page.render import render_page
from enclave.audit.baseline import Baseline, BaselineHeader
from enclave.audit.confirmation_plan import ConfirmationPlan
from enclave.audit.verdict import conclude
from enclave.detectors.registry import make_detector
from enclave.runtime.host_messages import (
    Admit,
    Ended,
    Event,
    HostCollateral,
    HostSettings,
    Logged,
    Started,
    Stop,
)
from fuzz.targets import Target
from fuzz.targets.rig import PARENT, PROBED, PROMPT, Rig
from sentinel_cli.summary import summarise
from sentinel_core.client.scan_references import ReferenceFile
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.exchange.declaration import Addition, Declaration, Traffic
from sentinel_core.documents.exchange.evidence import SimulatedEvidence, decode_evidence
from sentinel_core.documents.exchange.handshake import Claim
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.report import Calibration, OwnRun, Result
from sentinel_core.documents.request import Finding, Offer, Period, Request, Suspicion
from sentinel_core.documents.signing import PAYLOAD_TYPE, Signed, sign
from sentinel_core.documents.weights.inspection import ReplayOrder
from sentinel_core.documents.weights.replay import draw
from sentinel_core.documents.weights.scan import ReversedTrigger
from sentinel_core.documents.withheld import opened, withhold
from sentinel_core.encoding import Record, decode, encode, sha256
from sentinel_core.errors import InputError
from sentinel_core.logs.prompt import prompt_bytes, rerun_prompt
from sentinel_core.verify.evidence import verify_evidence
from sentinel_core.verify.report import verify_bundle
from tests.support.logs import profile_of
from tests.support.reports import (
    BASELINE,
    MODEL,
    NOISE_TRIGGER,
    REPLAYED,
    SAMPLED,
    TARGET,
    Notary,
    audit_of,
    sample,
)
from tests.support.sgx_quotes import Vendor

ADAPTED = ModelParts(MODEL, (BASELINE,))


class Answered(Record, frozen=True):
    request: Request
    result: Result


def _answered(notary):
    """One of each kind."""
    inspection = replace(NOISE_TRIGGER, replayed=replace(REPLAYED, matched=4, mismatched=0))
    baseline = Calibration(baseline=BASELINE, samples=60, set_aside=1, held_out=59, false_alarms=1)
    finding = Finding(MODEL, (Suspicion(MODEL, 0, True),))
    short = {"targets": (replace(TARGET, profile=SAMPLED.head(3)),)}
    _, audit = notary.audit(notary.traffic(**short), [sample("awaited", 1), sample("unchecked")])
    challenge = replace(notary.challenge(["a boot\u200b", "=1"]), **short)
    reaudit = notary.request("reaudit", finding=finding, samples=1, **short)
    found = [
        audit,
        notary.audit(challenge, [sample("confirmed", 1), sample()])[1],
        notary.audit(reaudit, [sample()])[1],
        notary.receive(notary.calibration(), baseline)[1],
        notary.receive(notary.inspection(replays=audit), inspection)[1],
    ]
    return [*(Answered(each.request, each.report.result) for each in found), _of_adapters(notary)]


def _of_adapters(notary):
    """An audit of traffic with all that version 2 added: a parent, a new LoRA and a finding."""
    request = notary.traffic(targets=(replace(PROBED, baseline=BASELINE),), only_due=True)
    added = replace(TARGET, profile=SAMPLED.head(3), model=ADAPTED)
    own = OwnRun(target=1, log_digest=MODEL)
    samples = [
        replace(sample("confirmed", 1, target=1), fault=ADAPTED, runs_digest=MODEL),
        replace(sample(number=1), rerun=True, own_run=own),
    ]
    tests = [replace(audit_of(request, []).count_tests[0], sensitivity={"patch": 0.5})] * 2
    audit = conclude(
        request, samples, tests, added=[added], traffic=_traffic(), uncovered_inputs={"image": 1}
    )
    calibration = Calibration(
        baseline=BASELINE, samples=1, set_aside=0, held_out=1, false_alarms=0, logs=(MODEL, None)
    )
    return Answered(request, withhold(replace(audit, calibrations=(calibration,)), b"salt")[0])


def _traffic():
    idle = Period(datetime(2026, 3, 1, tzinfo=UTC), datetime(2026, 3, 2, tzinfo=UTC))
    return Traffic(served=4, logged=2, trajectories=1, rate=0.5, idle=(idle,))


def declaration(folder):
    target = replace(PROBED, model=ADAPTED)
    seed = Declaration(
        revisions={"tiles": 2},
        trigger_words=("sks", "a.b"),
        traffic=_traffic(),
        additions=(Addition(target=target, samples=60),),
    )

    def parse(data):
        declared = decode(data, Declaration, "it")
        rerun_prompt(PROMPT, declared.trigger_words)
        for addition in declared.additions:
            make_detector(addition.target.detector, addition.target.profile)

    return Target(parse, [encode(seed)], "json")


def opening(folder):
    """The withheld statuses of an audit, up to what a replay draws from them."""
    notary = Notary(folder)
    request, order = notary.traffic(), notary.inspection().inspection
    order = replace(
        order, replay=ReplayOrder(request_digest=MODEL, result_digest=MODEL, samples=2, steps=2)
    )
    marks = ("clean", "dismissed", "confirmed", "unchecked")
    audit, seed = withhold(audit_of(request, [sample(mark) for mark in marks]), b"salt")

    def parse(data):
        whole = opened(replace(audit, withheld=sha256(data)), data)
        return whole.fits(request) and draw(order, MODEL, request, whole).models_besides(MODEL)

    return Target(parse, [seed], "json")


def envelope(folder):
    key = Notary(folder).auditor
    seed = encode(sign(Claim(nonce=b"nonce"), key.signing_key))
    trusted = [key.card.key]
    return Target(lambda data: decode(data, Signed, "it").verify(Claim, trusted), [seed], "json")


def statement(folder):
    key = Notary(folder).auditor.signing_key
    signed, signer = sign(Claim(nonce=b"nonce", stored=(MODEL,)), key), CryptoSigner(key)

    def parse(payload):
        made = bytes.fromhex(dsse.Envelope(payload, PAYLOAD_TYPE, {}).sign(signer).signature)
        signatures = (replace(signed.signatures[0], sig=made),)
        return Signed(PAYLOAD_TYPE, payload, signatures).verify(Claim, [signed.signer])

    return Target(parse, [signed.payload], "json")


def offer(folder):
    def parse(data):
        for profile in decode(data, Offer, "it").profiles:
            str(profile), profile.id, profile.digest, SAMPLED.differences(profile)

    profiles = (SAMPLED.head(3), profile_of(steps=3))
    seed = Offer(model_digest=MODEL, provider=MODEL, profiles=profiles, encoder=MODEL)
    parental = {"parent": PARENT, "probe": PROBED.profile, "former_digests": (MODEL,)}
    adapted = replace(seed, model_digest=ADAPTED.digest, parts=ADAPTED, **parental)
    return Target(parse, [encode(seed), encode(adapted)], "json")


def request(folder):
    def parse(data):
        asked = decode(data, Request, "it")
        asked.name, [trial.prompt_bytes() for trial in asked.trials]
        for target in asked.targets:
            make_detector(target.detector, target.profile)

    return Target(parse, [encode(each.request) for each in _answered(Notary(folder))], "json")


def bundle(folder):
    notary = Notary(folder)
    first = _answered(notary)[0]
    _, audit = notary.receive(first.request, first.result)
    _, confirmation = notary.receive(first.request, first.result, audit)
    seeds = [encode(audit.bundle), encode(confirmation.bundle)]
    return Target(
        lambda data: verify_bundle(Bundle.parse(data, "it"), notary.policy), seeds, "json"
    )


def result(folder):
    """Whatever a simulated enclave may sign, up to every form in which it is shown."""
    notary = Notary(folder)

    def parse(data):
        given = decode(data, Answered, "it")
        verified = verify_bundle(notary.bundle(given.request, given.result), notary.policy)
        summarise(verified, Path())
        export_csv(verified, None)
        render_page(verified, "report.json", None).encode()

    return Target(parse, list(map(encode, _answered(notary))), "json")


def evidence(folder):
    vendor = Vendor()
    hardware, simulation = Notary(folder / "sgx", vendor=vendor), Notary(folder / "simulated")
    first = _answered(simulation)[0]
    seeds = [each.bundle(first.request, first.result).evidence for each in (hardware, simulation)]

    def parse(data):
        found = decode_evidence(data)
        policy = (simulation if isinstance(found, SimulatedEvidence) else hardware).policy
        with pytest.MonkeyPatch.context() as patch:
            vendor.take_intels_place(patch)
            return verify_evidence(found, policy, datetime.now(UTC))

    return Target(parse, list(map(encode, seeds)), "json")


def baseline(folder):
    parties = dict.fromkeys(("auditor", "provider", "model_digest", "profile_digest"), MODEL)
    header = BaselineHeader(
        salt=b"salt", detector=TARGET.detector, held_out=50, false_alarms=1, **parties
    )
    seed = Baseline(header, {"mean": np.ones(2), "margin": np.ones((1, 2))}).to_bytes()
    return Target(lambda data: Baseline.from_bytes(data, sha256(data)), [seed], "safetensors")


def host_lines(folder):
    def parse(data):
        line = data.decode(errors="surrogateescape")
        with suppress(InputError):
            return decode(line, HostSettings, "it")
        return decode(line, Admit | HostCollateral | Stop | Started | Event, "it")

    seeds = [
        HostSettings(listen="127.0.0.1:0", state="state", admitted=(MODEL,)),
        HostCollateral(collateral={"tcb_info": "{}"}),
        Admit(keys=(MODEL,)),
        Stop(grace_seconds=10),
        Started(address="127.0.0.1:1", measurement=MODEL, simulated=True),
        Logged(level="info", message="answered", tenant=True),
        Ended(call="exchange", ending="done", tenant=True, seconds=1, received_bytes=1),
    ]
    return Target(parse, list(map(encode, seeds)), "json")


def prompt(folder):
    """A flagged prompt, as the enclave cuts it into edits."""
    scorer = Rig(folder).scorer
    texts = [{"prompt": "a b\u043eot\u200b zz zz"}, {"prompt": "a", "negative_prompt": "dull"}]
    return Target(
        lambda data: ConfirmationPlan(scorer, MODEL, data), [*map(prompt_bytes, texts)], "json"
    )


def trigger(folder):
    values = np.ones(4, "<f4").tobytes()
    seed = ReversedTrigger(version=1, shape=(1, 2, 2), shift=values, scale=values, picture=b"png")
    return Target(lambda data: decode(data, ReversedTrigger, "it").arrays(), [encode(seed)], "json")


def references(folder):
    spread = {"mean": 1, "deviation": 0.1}
    weights = {"kl_mean_weight": 1, "kl_variance_weight": 1, "bias": 0, "backdoored_models": 9}
    reference = {"architecture": MODEL, "measured_on": "", "method": "default", "benign_models": 50}
    reference |= {"kl_mean": spread, "kl_variance": spread, "classifier": weights}
    seed = json.dumps({"version": 1, "references": [reference]}).encode()
    return Target(lambda data: decode(data, ReferenceFile, "it"), [seed], "json")
