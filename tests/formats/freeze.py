"""Writes one example of every stored format, as today's code stores it.

    python -m tests.formats.freeze NAME

Run it when a format gets a new version, and keep the earlier folders: the tests open them all.
"""

import argparse
import json
import shutil
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
from cryptography.hazmat.primitives.serialization import Encoding
from msgspec.structs import replace

from provider_client.ledger import ModelLocation, RepairEnding
from provider_client.repair.record import FILE_NAME, RepairRecord
from provider_client.spool.store import Entry, Label
from sentinel_core.client.inputs.trajectory_file import write_trajectory_file
from sentinel_core.documents.request import Finding, Offer, Suspicion
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.documents.weights.scan import ReversedTrigger
from sentinel_core.encoding import encode, sha256
from sentinel_core.files import write_atomically
from sentinel_core.logs.prompt import prompt_bytes
from sentinel_core.verify.report import accept_bundle
from tests.support.logs import make_logs, profile_of, prompts_of
from tests.support.reports import MISMATCH, NOISE_TRIGGER, SAMPLED, Notary, audit_of, sample
from tests.support.sgx_quotes import Vendor
from tests.support.world import World

EXAMPLES = Path(__file__).parent / "examples"
PROFILE = replace(profile_of(steps=6, shape=(1, 2, 2), dtype="float16"), sampler=SAMPLED.sampler)
TRIGGERED = "a boot\N{ZERO WIDTH SPACE}"
SHIFT = [0.5, -1.0, 0.0, 2.0]
REPAIRED = sha256(b"repaired")


def freeze(folder):
    """Confirmations, re-audits and inspections need a model, so their results are made up."""
    world = World(folder)
    provider, model = world.provider, world.model_digest
    offer = Offer(model_digest=model, provider=provider.identity.card.key, profiles=(PROFILE,))
    world.offer = provider.publish(offer, provider.home / "offer.json")

    def answer(issued, logs):
        digest = Signed.load(issued.path).digest
        for position, (trial, log) in enumerate(zip(issued.request.trials, logs, strict=False)):
            label = Label(model, PROFILE, trial.prompt_bytes(), trial.seed)
            provider.spool.write(provider.spool.request_path(digest, position), Entry(label, log))
        return provider.submit(issued.path)

    calibration = world.auditor.request_calibration(world.offer, prompts_of(50), samples=50, seed=1)
    answer(calibration, make_logs(50, 1, PROFILE))
    world.auditor.receive()
    logs, prompts = make_logs(3, 2, PROFILE), ["a bag", "a coat", TRIGGERED]
    logs[-1].prediction[2:] += 50
    write_trajectory_file(folder / "traffic.safetensors", PROFILE, logs)
    provider.spool.add_traffic(
        Entry(Label(model, PROFILE, prompt_bytes({"prompt": prompt}), seed), log)
        for seed, (prompt, log) in enumerate(zip(prompts, logs, strict=True))
    )
    traffic = answer(world.auditor.request_traffic(world.offer), [])
    world.auditor.receive()
    _follow_up(world, traffic)
    # This one stays in the outbox.
    last = answer(world.auditor.request_challenge(world.offer, ["a cap"], seed=1), logs).verified
    _on_hardware(folder / "sgx")

    states = {each.request: each.state for each in world.auditor.status()}
    states[last.request.name] = last.audit.verdict
    expected = {"states": states, "prompts": prompts, "flagged": [TRIGGERED], "shift": SHIFT}
    (folder / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
    world.weights.unlink()
    shutil.rmtree(provider.home / "locks")


def _follow_up(world, traffic):
    provider, audit = world.provider, traffic.verified
    notary, digest = Notary(world.auditor.home, provider.identity), audit.report.request_digest

    def enter(request, result, earlier=None):
        verified = notary.receive(request, result, earlier)[1]
        write_atomically(
            world.auditor.home / "requests" / f"{request.name}.json",
            verified.bundle.request.to_file(),
        )
        own = accept_bundle(verified.bundle, provider.policy, provider.identity)
        provider.ledger.store_answer(own, traffic.flagged if earlier else [])
        return own, own.save(provider.home)

    *clean, flagged = audit.audit.samples
    confirmed = audit_of(audit.request, [*clean, replace(flagged, confirmation="confirmed")])
    found, path = enter(
        audit.request, replace(confirmed, count_tests=audit.audit.count_tests), audit
    )
    finding = Finding(digest, (Suspicion(flagged.commitment, 0, True),))
    reaudit = notary.request("reaudit", finding=finding, samples=1, model_digest=REPAIRED)
    enter(reaudit, audit_of(reaudit, [sample()]))
    enter(notary.inspection(scan=False, replays=audit, model_digest=world.model_digest), MISMATCH)
    enter(notary.inspection(model_digest=world.model_digest), NOISE_TRIGGER)

    shift, scale = np.array([SHIFT, [1] * 4], "<f4")
    trigger = ReversedTrigger(
        version=1, shape=(1, 2, 2), shift=shift.tobytes(), scale=scale.tobytes(), picture=b"PNG"
    )
    provider.ledger.store_trigger(trigger, world.model_digest)
    (world.folder / "trigger.json").write_bytes(encode(trigger))
    record = RepairRecord(
        model_digest=REPAIRED,
        parent_digest=world.model_digest,
        report_digest=found.bundle.report.digest,
        request_digest=digest,
        simulated=True,
        settings={"method": "default"},
        steps=100,
        converged=True,
        time=datetime.now(UTC),
    )
    signed = sign(record, provider.identity.signing_key)
    write_atomically(provider.home / FILE_NAME, signed.to_file())
    ending = RepairEnding(
        request=found.request.name, report=path.name, simulated=True, model_digest=REPAIRED
    )
    provider.ledger.remember_model(REPAIRED, ModelLocation("./repairs/model", "float16"))
    provider.ledger.end_repair(digest, ending, announced=True)


def _on_hardware(folder):
    """Under a root of the tests' own. The receipt keeps its collateral from expiring."""
    vendor = Vendor()
    with tempfile.TemporaryDirectory() as home, pytest.MonkeyPatch.context() as patch:
        vendor.take_intels_place(patch)
        notary = Notary(Path(home), vendor=vendor)
        report, _ = notary.audit(notary.traffic(), [sample(), sample("unchecked")])
        folder.mkdir()
        shutil.copy(report, folder / "report.json")
        shutil.copy(notary.home / "auditor-policy.toml", folder)
    (folder / "root.der").write_bytes(vendor._root.certificate.public_bytes(Encoding.DER))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Freezes an example of every stored format.")
    parser.add_argument("name", help=f"Of a new folder in {EXAMPLES.name}/, such as 2.")
    out = EXAMPLES / parser.parse_args().name
    if out.exists():
        parser.error(f"{out} exists; delete it only if no release has written its formats")
    with tempfile.TemporaryDirectory() as scratch:
        freeze(Path(scratch))
        shutil.copytree(scratch, out, copy_function=shutil.copyfile)
