"""Kills provider, enclave and auditor with SIGKILL at random points, and checks what survives.

The seed picks the prompts, and the share of a job's usual duration after which the kill comes.
Where that lands also depends on the machine's timing.
"""

import argparse
import json
import random
import sys
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack
from itertools import cycle
from pathlib import Path
from tempfile import TemporaryDirectory

from soak_parts import claims, commands
from soak_parts.commands import Command
from soak_parts.parties import Job, Parties

from sentinel_core.documents.bundle import Bundle
from sentinel_core.documents.report import Audit
from sentinel_core.verify.report import VerifiedReport, verify_bundle

# Who dies during which job.
PLAN = [
    ("provider", "calibration"),
    ("enclave", "traffic_audit"),
    ("auditor", "receive"),
    ("provider", "traffic_audit"),
    ("enclave", "calibration"),
    ("auditor", "receive"),
    ("enclave", "receive"),
]
PLAN_WITH_MODEL = [
    *PLAN,
    ("provider", "challenge"),
    ("provider", "capture"),
    ("provider", "challenge"),
]
CLAIMS = ("lost_reports", "lost_baselines", "damaged_logs", "generated_again", "unfinished")
_CONNECTION_ERRORS = ("NetworkError", "TransportError")
_TIMEOUT_SECONDS = 300
# So that kills also reach the very end of a job that runs longer than usual.
_OVERSHOOT = 1.25


class Soak:
    def __init__(self, parties: Parties, chance: random.Random) -> None:
        self._parties, self._chance = parties, chance
        self._seconds: dict[str, float] = {}
        self.acknowledged: dict[str, VerifiedReport] = {}
        self.faults: dict[str, set[str]] = {claim: set() for claim in CLAIMS}
        self.kills: Counter[str] = Counter()
        self.logs_kept = self.ridden_out = 0

    def finish(self, job: Job) -> Command:
        began = time.monotonic()
        command = self._start(job)
        if not self._ends_well(command):
            self._note("unfinished", [f"{job.name}: {command.errors}"])
        self._seconds.setdefault(job.name, time.monotonic() - began)
        return command

    def kill_during(self, victim: str, job: Job) -> bool:
        """False if the job ended first. Either way it is then finished."""
        spool = self._parties.provider.spool
        before = claims.held_logs(spool)
        command, began = self._start(job), time.monotonic()
        command.process.join(self._chance.uniform(0, _OVERSHOOT) * self._seconds[job.name])
        if command.process.exitcode is not None:
            self._seconds[job.name] = time.monotonic() - began
            if not self._ends_well(command):
                self._note("unfinished", [f"{job.name}: {command.errors}"])
            return False

        self.kills[f"{victim} during {job.name}"] += 1
        if victim == "enclave":
            self._parties.kill_and_restart_enclave()
        else:
            command.process.kill()
        ended = self._ends_well(command)
        if victim == "enclave" and ended:
            self.ridden_out += 1
        elif victim == "enclave" and command.printed.get("error") not in _CONNECTION_ERRORS:
            self._note("unfinished", [f"{job.name}: {command.errors}"])
        self._note("damaged_logs", claims.damaged_logs(spool))
        held = claims.held_logs(spool)
        if not ended and job.name != "capture":
            again = self.finish(job).generated & held
            self._note("generated_again", (f"{job.name}: seed {seed}" for _, seed in again))
            self.logs_kept += len(held - before)
        return True

    def receive_and_check(self) -> None:
        parties = self._parties
        self.finish(parties.receive())
        self._note("lost_reports", claims.lost_reports(parties.auditor, self.acknowledged))
        lost = claims.lost_baselines(parties.provider, parties.state, self.acknowledged)
        self._note("lost_baselines", lost)

    def _start(self, job: Job) -> Command:
        return Command(self._parties.folder, job.work, *job.arguments)

    def _ends_well(self, command: Command) -> bool:
        """A report counts as acknowledged once the provider's command has printed it."""
        command.process.join(_TIMEOUT_SECONDS)
        command.process.kill()
        printed = command.printed
        if "report" in printed:
            shown = verify_bundle(Bundle.load(printed["report"]), self._parties.provider.policy)
            self.acknowledged[shown.request.name] = shown
            audit = shown.report.result
            if isinstance(audit, Audit) and (
                audit.positions("unchecked")
                or (audit.with_confirmation("awaited") and shown.request.trials)
            ):
                self._note("unfinished", [f"{shown.request.name} left samples unexamined"])
        self._note("lost_reports", printed.get("rejected", ()))
        return bool(printed) and "error" not in printed

    def _note(self, claim: str, faults: Iterable[str]) -> None:
        for fault in set(faults) - self.faults[claim]:
            print(f"{claim}: {fault}", file=sys.stderr)
            self.faults[claim].add(fault)


def run(parties: Parties, chance: random.Random, kills: int, *, model: bool) -> Soak:
    soak = Soak(parties, chance)
    # Once undisturbed, which also shows how long each job takes.
    soak.finish(parties.calibration())
    if model:
        soak.finish(parties.offer_model())
        soak.finish(parties.model_calibration())
    soak.receive_and_check()
    for make in (parties.traffic_audit, *((parties.challenge, parties.capture) if model else ())):
        soak.finish(make())

    plan = cycle(PLAN_WITH_MODEL if model else PLAN)
    while soak.kills.total() < kills:
        victim, name = next(plan)
        killed = False
        while not killed:
            if name == "receive":
                soak.finish(parties.traffic_audit())
            killed = soak.kill_during(victim, getattr(parties, name)())
    soak.receive_and_check()
    return soak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--no-model", action="store_true", help="no generation, so no torch")
    options = parser.parse_args()
    commands.preload(model=not options.no_model)
    chance = random.Random(options.seed)
    with TemporaryDirectory() as folder, ExitStack() as stack:
        parties = Parties(Path(folder), stack, chance)
        soak = run(parties, chance, options.kills, model=not options.no_model)
    reports = soak.acknowledged.values()
    figures = {
        "simulated": True,
        "kills": soak.kills.total(),
        "kills_by_job": dict(sorted(soak.kills.items())),
        "acknowledged_reports": len(reports),
        "acknowledged_baselines": sum(each.report.kind == "calibrate" for each in reports),
        "confirmations": sum(each.report.kind == "confirm" for each in reports),
        "enclave_kills_ridden_out": soak.ridden_out,
        "logs_kept_across_kills": soak.logs_kept,
    } | {claim: len(faults) for claim, faults in soak.faults.items()}
    lines = (f"{name:26} {value}" for name, value in figures.items())
    print(json.dumps(figures) if options.json else "\n".join(lines))
    sys.exit(any(soak.faults.values()))


if __name__ == "__main__":
    main()
