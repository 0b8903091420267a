"""The log enclave's work without its exchange, on logs of a few bytes."""

from dataclasses import replace as with_fields
from functools import cached_property
from types import SimpleNamespace

import msgspec
import numpy as np
from msgspec.structs import replace

from enclave.audit.confirmation_plan import ConfirmationPlan
from enclave.audit.handler import AuditHandler
from enclave.audit.scorer import confirmer_of, scorers_of
from enclave.detectors.parent.layout import STEPS
from enclave.detectors.registry import make_detector
from enclave.work import Session
from sentinel_core.crypto.cipher import Reader, framed
from sentinel_core.documents.detectors import DetectorSettings, revisions
from sentinel_core.documents.exchange.declaration import Declaration
from sentinel_core.documents.model import Parent
from sentinel_core.documents.request import Target
from sentinel_core.documents.signing import sign
from sentinel_core.encoding import encode, sha256
from sentinel_core.logs.profile import make_profile
from sentinel_core.logs.prompt import prompt_bytes
from sentinel_core.v1 import log_pb2
from tests.support.logs import make_logs, profile_of
from tests.support.reports import SAMPLED, Notary

SALT = bytes(32)
PROMPT = prompt_bytes({"prompt": "boot"})
_SMALL = profile_of(steps=4, shape=(1, 2, 2), dtype="float16")
_PROBE = make_profile(
    prediction_type="sample",
    timestep=np.linspace(999, 450, STEPS),
    alpha=np.linspace(0.1, 0.9, STEPS),
    sigma=np.linspace(0.9, 0.4, STEPS),
    shape=(2, 2, 1, 2, 2),
    dtype="float16",
    sampler=SAMPLED.sampler,
)
PARENT = Parent(digest=sha256(b"parent"), name="parent", dtype="float16")
PROBED = Target(profile=_PROBE, detector=DetectorSettings(name="parent", parent=PARENT))
CALIBRATION_SAMPLES = 60
# Enough for a confirmer to set its bar.
_WITH_FURTHER_RUNS = 24


class Rig:
    """`targets` has a calibrated one for `tiles` and one for `tnc`. `probed` is for `parent`."""

    def __init__(self, folder):
        self.notary, self._baselines = Notary(folder), {}
        self._runtime = SimpleNamespace(
            baselines=SimpleNamespace(load=self._baselines.get, store=lambda baseline: None)
        )
        tiles = Target(
            profile=replace(_SMALL, sampler=SAMPLED.sampler),
            detector=DetectorSettings(name="tiles", false_alarm_rate=0.05),
        )
        tnc = Target(profile=_SMALL, detector=DetectorSettings(name="tnc"))
        self.targets = (self._calibrated(tiles), self._calibrated(tnc))
        self.scorer = self.scorer_of(self.targets[0])

    @cached_property
    def probed(self):
        return self._calibrated(PROBED)

    def scorer_of(self, target):
        return scorers_of(self.notary.traffic(targets=(target,)), self._baselines)[0]

    def session(self, request, follows=None):
        signed = sign(request, self.notary.auditor.signing_key)
        return Session(b"", request, signed, signed, follows)

    def answer(self, session, plaintext):
        return AuditHandler(session, self._runtime).answer(Reader([plaintext]))

    def log(self, target, seed=0):
        """As much of one as the target's detector takes."""
        (log,) = make_logs(1, seed, target.profile)
        if target.detector.name != "tiles":
            return with_fields(log, sample=None)
        return with_fields(log, condition=np.random.default_rng(seed).normal(size=2))

    def sample(self, target, index=0, number=0, **header):
        log = self.log(target, number)
        header = {"prompt": prompt_bytes({"prompt": str(number)}), "salt": SALT} | header
        message = log_pb2.SampleHeader(target=index, condition=log.condition_bytes(), **header)
        return b"".join([framed(message), *log.tensors()])

    def run(self, target, number=0):
        log = self.log(target, number)
        return b"".join(
            [framed(log_pb2.RunHeader(condition=log.condition_bytes())), *log.tensors()]
        )

    def calibration(self, target):
        """The request for this target's baseline, and each sample of its stream."""
        target = replace(target, baseline=None)
        confirmer = confirmer_of(make_detector(target.detector, target.profile), target)
        with_runs = min(confirmer.calibration_prompts, _WITH_FURTHER_RUNS) if confirmer else 0
        samples = []
        for number in range(CALIBRATION_SAMPLES):
            prompt = prompt_bytes({"prompt": f"boot {number}"})
            runs = confirmer.calibration_runs(prompt) if number < with_runs else ()
            header = {"prompt": prompt, "has_calibration_runs": bool(runs)}
            further = (self.run(target, 100 * number + at) for at in range(len(runs)))
            samples.append(b"".join([self.sample(target, number=number, **header), *further]))
        return replace(self.notary.calibration(), targets=(target,), samples=len(samples)), samples

    def examination(self, target, digest):
        """What opens the commitment to PROMPT, with all the runs that its ruling needs."""
        scorer, features = self.scorer_of(target), {}
        plan = ConfirmationPlan(scorer, digest, PROMPT)
        while needs := plan.rule(features).needs:
            features |= {at: scorer.detector.features(self.log(target, at)) for at in needs}
        header = framed(log_pb2.Reopened(prompt=PROMPT, salt=SALT, runs=features))
        return b"".join([header, *(self.run(target, at) for at in features)])

    def _calibrated(self, target):
        request, samples = self.calibration(target)
        stream = b"".join([preamble(len(samples)), *samples])
        private = self.answer(self.session(request), stream).private
        (baseline,) = msgspec.msgpack.decode(private)
        self._baselines[sha256(baseline)] = baseline
        return replace(target, baseline=sha256(baseline))


def preamble(samples, declared=None, **fields):
    declaration = encode(replace(declared or Declaration(), revisions=revisions()))
    return framed(
        log_pb2.Preamble(samples=samples, baseline_salt=SALT, declaration=declaration, **fields)
    )
