"""A provider, an auditor and an in-memory enclave, joined by a wire that tests can corrupt."""

from itertools import count

from auditor_client import Auditor
from enclave.audit.handler import AuditHandler
from enclave.protocol import Enclave
from enclave.runtime.native import native_runtime
from provider_client import Provider
from provider_client.spool.outside.importing import weights_digest
from provider_client.spool.store import Entry, Label
from sentinel_core.client.inputs.trajectory_file import write_trajectory_file
from sentinel_core.documents.identity import Identity
from sentinel_core.logs.prompt import prompt_bytes
from sentinel_core.verify.policy import Policy, policy_path
from tests.support.logs import PROFILE, make_logs, prompts_of


class Wire:
    """Records every frame. `to_enclave` and `to_client` map one stream of frames to another."""

    def __init__(self, enclave):
        self.enclave = enclave
        self.sent, self.received = [], []
        self.repair()

    def repair(self):
        self.to_enclave = self.to_client = lambda frames: frames

    def exchange(self, frames):
        return self._call(self.enclave.exchange, frames)

    def collect(self, frames):
        return self._call(self.enclave.collect, frames)

    def _call(self, call, frames):
        def tapped(frames, record):
            for frame in frames:
                record.append(frame)
                yield frame

        replies = call(iter(self.to_enclave(tapped(frames, self.sent))))
        yield from tapped(self.to_client(replies), self.received)


class World:
    def __init__(self, folder, detector="tnc"):
        self.folder, self.state, self.detector = folder, folder / "state", detector
        roles = ("provider", "auditor")
        if not (folder / "provider").exists():
            cards = [Identity.create(folder / role, role).card for role in roles]
            Policy.create(folder / "provider", cards[1:], simulated=True)
            Policy.create(folder / "auditor", cards[:1], simulated=True)
        self.cards = [Identity.load(folder / role, role).card for role in roles]
        self.wire = Wire(None)
        self.restart_enclave()
        self.connect(self.wire)
        self._numbers = count(1)
        self.weights = folder / "weights.bin"
        self.weights.write_bytes(b"weights")
        self.model_digest = weights_digest(self.weights)
        self.offer = None

    def restart_enclave(self):
        self.wire.enclave = Enclave(
            native_runtime(self.state), [card.key for card in self.cards], AuditHandler
        )

    def connect(self, enclave):
        self.provider = Provider(self.folder / "provider", enclave=enclave)
        self.auditor = Auditor(self.folder / "auditor", enclave=enclave)

    def policy_file(self, role):
        return policy_path(self.folder / role, role)

    def edit_policy(self, role, old, new):
        path = self.policy_file(role)
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))
        self.connect(self.wire)

    def trajectory_file(self, logs, profile=PROFILE):
        path = self.folder / f"logs-{next(self._numbers)}.safetensors"
        write_trajectory_file(path, profile, logs)
        return path

    def serve(self, logs, prompts=None, profile=PROFILE, model_digest=None):
        prompts = prompts or prompts_of(len(logs), f"request {next(self._numbers)}")
        digest = model_digest or self.model_digest
        self.provider.spool.add_traffic(
            Entry(Label(digest, profile, prompt_bytes({"prompt": prompt}), None), log)
            for prompt, log in zip(prompts, logs, strict=True)
        )

    def describe(self, *profiles):
        """Offers these profiles, and leaves the spool without traffic."""
        for profile in profiles or [PROFILE]:
            self.serve(make_logs(1, 0, profile), profile=profile)
        self.offer, offer = self.provider.describe()
        for path in self.provider.spool.traffic():
            path.unlink()
        return offer

    def calibration(self, logs=None, profile=PROFILE, **options):
        """A request whose logs are in the spool."""
        logs = logs or make_logs(100, 1, profile)
        options = {"samples": len(logs), "detector": self.detector} | options
        issued = self.auditor.request_calibration(self.offer, prompts_of(len(logs)), **options)
        self.provider.import_answer(self.trajectory_file(logs, profile), request=issued.path)
        return issued.path

    def calibrate(self, *args, **options):
        answer = self.provider.submit(self.calibration(*args, **options))
        self.auditor.receive()
        return answer.verified.calibration

    def challenge(self, logs=None, prompts=None, **options):
        logs = logs or make_logs(30, 2)
        prompts = prompts or prompts_of(len(logs), "challenge")
        issued = self.auditor.request_challenge(self.offer, prompts, **options)
        self.provider.import_answer(self.trajectory_file(logs), request=issued.path)
        return issued.path

    def audit_traffic(self, **options):
        return self.provider.submit(self.auditor.request_traffic(self.offer, **options).path)
