"""The log enclave's work without its exchange, on logs of a few bytes."""

from dataclasses import replace as with_fields
from types import SimpleNamespace

import msgspec
import numpy as np
from msgspec.structs import replace

from enclave.audit.handler import AuditHandler
from enclave.audit.scorer import scorers_of
from enclave.work import Session
from sentinel_core.crypto.cipher import Reader, framed
from sentinel_core.documents.declaration import Declaration
from sentinel_core.documents.detectors import DetectorSettings, revisions
from sentinel_core.documents.request import Target
from sentinel_core.documents.signing import sign
from sentinel_core.encoding import encode, sha256
from sentinel_core.logs.prompt import prompt_bytes
from sentinel_core.v1 import log_pb2
from tests.support.logs import make_logs, profile_of
from tests.support.reports import SAMPLED, Notary

SALT = bytes(32)
PROMPT = prompt_bytes({"prompt": "boot"})
_SMALL = profile_of(steps=4, shape=(1, 2, 2), dtype="float16")


class Rig:
    """`targets` has a calibrated one for `tiles`, and one for `tnc`."""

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
        self.scorer = scorers_of(self.notary.traffic(targets=self.targets), self._baselines)[0]

    def session(self, request, follows=None):
        signed = sign(request, self.notary.auditor.signing_key)
        return Session(b"", request, signed, signed, follows)

    def answer(self, session, plaintext):
        return AuditHandler(session, self._runtime).answer(Reader([plaintext]))

    def log(self, target, seed=0):
        """As much of one as the target's detector takes."""
        (log,) = make_logs(1, seed, target.profile)
        if target.detector.name == "tnc":
            return with_fields(log, sample=None)
        return with_fields(log, condition=np.random.default_rng(seed).normal(size=2))

    def sample(self, target, index=0, number=0, **header):
        log = self.log(target, number)
        header = {"prompt": prompt_bytes({"prompt": str(number)}), "salt": SALT} | header
        message = log_pb2.SampleHeader(target=index, condition=log.condition_bytes(), **header)
        return b"".join([framed(message), *log.tensors()])

    def _calibrated(self, target, samples=60):
        request = replace(self.notary.calibration(), targets=(target,), samples=samples)
        logs = [self.sample(target, number=number) for number in range(samples)]
        private = self.answer(self.session(request), b"".join([preamble(samples), *logs])).private
        (baseline,) = msgspec.msgpack.decode(private)
        self._baselines[sha256(baseline)] = baseline
        return replace(target, baseline=sha256(baseline))


def preamble(samples, declared=None, **fields):
    declaration = encode(replace(declared or Declaration(), revisions=revisions()))
    return framed(
        log_pb2.Preamble(samples=samples, baseline_salt=SALT, declaration=declaration, **fields)
    )
