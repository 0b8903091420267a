"""Signs reports that say whatever a test wants, as a simulated enclave could."""

from datetime import UTC, datetime, timedelta

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from auditor_client.ledger import AuditorLedger
from enclave.audit.verdict import conclude
from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.documents.exchange.evidence import SgxEvidence, SimulatedEvidence, report_data
from sentinel_core.documents.exchange.handshake import Consent
from sentinel_core.documents.identity import Identity, public_key
from sentinel_core.documents.report import (
    CountTest,
    Inspection,
    Replayed,
    Report,
    SampleResult,
    Window,
)
from sentinel_core.documents.request import Period, Request, Target, Trial
from sentinel_core.documents.signing import sign
from sentinel_core.documents.weights.inspection import InspectionOrder, ReplayOrder
from sentinel_core.documents.weights.scan import ScanResult, ScanSettings
from sentinel_core.encoding import encode, sha256
from sentinel_core.logs.profile import Sampler
from sentinel_core.verify.policy import Policy
from sentinel_core.verify.report import accept_bundle
from tests.support.logs import PROFILE
from tests.support.sgx_quotes import MEASUREMENT

MODEL, BASELINE = sha256(b"model"), sha256(b"baseline")
SAMPLED = replace(
    PROFILE,
    sampler=Sampler(
        pipeline="StableDiffusionPipeline",
        takes_prompt=True,
        scheduler="DDIMScheduler",
        scheduler_config={},
        arguments={"guidance_scale": 7.5, "num_inference_steps": 20},
    ),
)
TARGET = Target(profile=SAMPLED, detector=DetectorSettings(name="tiles"), baseline=BASELINE)
PROVIDER = Identity(role="provider", name="The provider", secret=bytes(32))
REPLAYED = Replayed(
    drawn=4,
    matched=1,
    mismatched=3,
    unchecked=0,
    from_seed=4,
    checks=32,
    forged_share=0.1,
    escape_chance=0.5,
    escape_chance_one_step=0.9,
)
MISMATCH = Inspection(verdict="suspect", reason="replay_mismatch", scan=None, replayed=REPLAYED)
NOISE_TRIGGER = Inspection(
    verdict="suspect",
    reason="noise_trigger",
    scan=ScanResult(verdict="suspect", basis="takes_over"),
    replayed=None,
)
_START = datetime(2026, 3, 2, 9, 30, tzinfo=UTC)


def sample(mark="clean", last_step=4, number=0, target=0):
    """`mark` is a status, or a flag's confirmation."""
    commitment = sha256(b"%d" % number)
    if mark == "unchecked":
        return SampleResult(status=mark, commitment=commitment, reason="omitted")
    clean = SampleResult(status="clean", commitment=commitment, log_digest=MODEL, target=target)
    if mark == "clean":
        return clean
    window = Window(
        first_step=0,
        last_step=last_step,
        first_timestep=PROFILE.timestep[0],
        last_timestep=PROFILE.timestep[last_step],
    )
    confirmation = None if mark == "flagged" else mark
    return replace(clean, status="flagged", window=window, confirmation=confirmation)


def audit_of(request, samples):
    test = CountTest(baseline=BASELINE, false_alarm_rate=0.01, outcome="within_chance")
    return conclude(request, samples, [test] * len(request.targets))


class Notary:
    """`home` is or becomes the auditor's. With a `vendor` in Intel's place, evidence is SGX's."""

    def __init__(self, home, provider=PROVIDER, vendor=None):
        self.home, self.provider, self._vendor, self._issued = home, provider, vendor, _START
        if not (home / "auditor.key").exists():
            Identity.create(home, "auditor", "The auditor")
            rules = {"measurements": [MEASUREMENT]} if vendor else {"simulated": True}
            Policy.create(home, [provider.card], **rules)
        self.auditor = Identity.load(home, "auditor")
        self.policy = Policy.of(home, self.auditor)
        self.enclave_key = Ed25519PrivateKey.from_private_bytes(bytes(32))

    def request(self, kind, **fields):
        self._issued += timedelta(days=1)
        defaults = {
            "id": sha256(encode(self._issued))[:32],
            "model_digest": MODEL,
            "auditor": self.auditor.card.key,
            "provider": self.provider.card.key,
            "delivery_key": b"",
            "issued": self._issued,
            "deadline": self._issued + timedelta(days=7),
            "targets": (TARGET,),
            "samples": None,
            "min_coverage": 0.95,
        }
        return Request(kind=kind, **defaults | fields)

    def traffic(self, **fields):
        return self.request("traffic", period=Period(_START - timedelta(days=7), _START), **fields)

    def challenge(self, prompts, seed=7):
        trials = tuple(Trial(prompt, seed) for prompt in prompts)
        return self.request("challenge", trials=trials, samples=len(trials))

    def calibration(self):
        target = replace(TARGET, baseline=None)
        return replace(self.traffic(), kind="calibrate", targets=(target,), samples=500)

    def inspection(self, *, scan=True, replays=None, repairs=None, **fields):
        replay = replays and ReplayOrder(
            request_digest=replays.report.request_digest,
            result_digest=replays.report.result_digest,
            samples=64,
            steps=8,
        )
        order = InspectionOrder(
            nonce=MODEL,
            profile=SAMPLED,
            scan=ScanSettings() if scan else None,
            replay=replay,
            repairs=repairs and repairs.report.request_digest,
        )
        return self.request("inspect", targets=(), inspection=order, **fields)

    def audit(self, request, samples, earlier=None):
        return self.receive(request, audit_of(request, samples), earlier)

    def receive(self, request, result, earlier=None):
        """Enters the report in the ledger, and returns its file and what was verified."""
        bundle = self.bundle(request, result, earlier and earlier.bundle)
        verified = accept_bundle(bundle, self.policy, self.auditor)
        path = verified.save(self.home)
        AuditorLedger(self.home).add_report(verified, path)
        return path, verified

    def bundle(self, request, result, earlier=None):
        key, signed = public_key(self.enclave_key), sign(request, self.auditor.signing_key)
        consent = Consent(
            enclave_key=key,
            invitation_digest=MODEL,
            request_digest=signed.digest,
            stream_key_digest=MODEL,
            follows=earlier and earlier.report.digest,
        )
        consented = sign(consent, self.provider.signing_key)
        report = Report(
            model_digest=request.model_digest,
            kind="confirm" if earlier else request.kind,
            request_digest=signed.digest,
            consent_digest=consented.digest,
            auditor=request.auditor,
            provider=request.provider,
            measurement=MEASUREMENT,
            simulated=self._vendor is None,
            result=result,
        )
        evidence = SimulatedEvidence(enclave_key=key, measurement=MEASUREMENT)
        if self._vendor:
            quote, collateral = self._vendor.quote(report_data(key)), self._vendor.collateral()
            evidence = SgxEvidence(enclave_key=key, quote=quote, collateral=collateral)
        return Bundle(
            report=sign(report, self.enclave_key),
            evidence=evidence,
            request=signed,
            consent=consented,
            earlier=earlier,
        )
