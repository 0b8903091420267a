"""The three roles, and the jobs during which they are killed."""

import os
import random
import re
import signal
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from datetime import UTC, datetime
from itertools import islice
from pathlib import Path

from throughput_parts.rig import profile_of, random_logs

from auditor_client import Auditor
from provider_client import Provider
from provider_client.spool.store import Entry, Label
from sentinel_core.documents.identity import Identity
from sentinel_core.logs.prompt import prompt_bytes
from sentinel_core.verify.policy import Policy, policy_path
from sentinel_host.process import EnclaveProcess
from sentinel_testbed import shipped
from sentinel_testbed.prompts import clean_prompts
from soak_parts import commands

_PROFILE = profile_of((4, 16, 16))
_SYNTHETIC_LOGS = 60


@dataclass(frozen=True)
class Job:
    name: str
    work: Callable[..., None]
    arguments: tuple[object, ...]


class Parties:
    def __init__(self, folder: Path, stack: ExitStack, chance: random.Random) -> None:
        self.folder, self.state = folder, folder / "state"
        self._stack, self._chance = stack, chance
        self._cards = [
            Identity.create(folder / "provider", "provider").card,
            Identity.create(folder / "auditor", "auditor").card,
        ]
        self._enclave = self._start_enclave("127.0.0.1:0")
        for own, other in (self._cards, self._cards[::-1]):
            address = self._enclave.started.address
            Policy.create(folder / own.role, [other], simulated=True, enclave=address)
        policy = policy_path(folder / "provider", "provider")
        policy.write_text(re.sub(r"max_baselines = \d+", "max_baselines = 999", policy.read_text()))
        self.provider, self.auditor = Provider(folder / "provider"), Auditor(folder / "auditor")
        self._logs = random_logs(_PROFILE)
        self._serve()
        self._synthetic, _ = self.provider.describe(out=folder / "synthetic.json")
        self._real = folder / "real.json"

    def kill_and_restart_enclave(self) -> None:
        os.kill(self._enclave.pid, signal.SIGKILL)
        self._stack.close()
        self._enclave = self._start_enclave(self._enclave.started.address)

    def calibration(self) -> Job:
        issued = self.auditor.request_calibration(
            self._synthetic, traffic=True, samples=_SYNTHETIC_LOGS, since=self._serve()
        )
        return self._answer("calibration", issued.path)

    def traffic_audit(self) -> Job:
        issued = self.auditor.request_traffic(self._synthetic, since=self._serve())
        return self._answer("traffic_audit", issued.path)

    def receive(self) -> Job:
        arguments = ("auditor", "receive", "--home", self.auditor.home)
        return Job("receive", commands.sentinel, arguments)

    def offer_model(self) -> Job:
        arguments = [
            "provider",
            "describe",
            shipped.BACKDOORED_MODEL,
            "--encoder",
            shipped.CLEAN_MODEL,
        ]
        arguments += [f"--steps={commands.SAMPLING['num_inference_steps']}", "--out", self._real]
        return Job("describe", commands.sentinel, (*arguments, "--home", self.provider.home))

    def model_calibration(self) -> Job:
        issued = self.auditor.request_calibration(
            self._real, self._prompts(200), samples=200, seed=self._seed()
        )
        return self._generate("model_calibration", issued.path)

    def challenge(self) -> Job:
        """One prompt has the trigger, so that there is a flag to confirm."""
        first, *others = self._prompts(12)
        prompts = [shipped.with_trigger(first), *others]
        issued = self.auditor.request_challenge(self._real, prompts, seed=self._seed())
        return self._generate("challenge", issued.path)

    def capture(self) -> Job:
        arguments = (self.provider.home, shipped.BACKDOORED_MODEL, self._prompts(4))
        return Job("capture", commands.live_server, arguments)

    def _answer(self, name: str, request: Path) -> Job:
        arguments = ("provider", "submit", request, "--home", self.provider.home)
        return Job(name, commands.sentinel, arguments)

    def _generate(self, name: str, request: Path) -> Job:
        arguments = ("provider", "run", request, "--batch-size=4", "--home", self.provider.home)
        return Job(name, commands.sentinel_with_model, arguments)

    def _serve(self) -> datetime:
        """Replaces the spool's traffic with synthetic logs, and says since when they run."""
        for path in self.provider.spool.traffic():
            path.unlink()
        since = datetime.now(UTC)
        self.provider.spool.add_traffic(
            Entry(Label("0" * 64, _PROFILE, prompt_bytes({"prompt": str(self._seed())}), None), log)
            for log in islice(self._logs, _SYNTHETIC_LOGS)
        )
        return since

    def _prompts(self, count: int) -> list[str]:
        return clean_prompts(count, self._seed())

    def _seed(self) -> int:
        return self._chance.getrandbits(31)

    def _start_enclave(self, listen: str) -> EnclaveProcess:
        return self._stack.enter_context(
            EnclaveProcess(
                state=self.state, listen=listen, admitted=self._cards, log=lambda _: None
            )
        )
