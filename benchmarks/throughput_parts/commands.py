"""Each command in a process of its own, as people run it, beside the same call from Python."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import auditor_client
from sentinel_core.client.inputs.trajectory_file import write_trajectory_file
from sentinel_core.verify.policy import policy_path
from throughput_parts.audits import peak_in, peak_mib, running, seconds
from throughput_parts.rig import SHAPES, Rig, profile_of, random_logs

_IMPORTED = 10
# A child's `ru_maxrss` starts at its parent's size, so the command reports its own peak.
_SENTINEL = """
import atexit, sys
atexit.register(lambda: print(open("/proc/self/status").read(), file=sys.stderr))
from sentinel_cli.main import main
main()
"""


@dataclass(frozen=True)
class _Run:
    seconds: float
    peak_mib: float


def start_up(folder: Path, samples: int, rounds: int) -> dict[str, float]:
    """`auditor verify` reads a report on `samples` logs, whose shape is nothing to it."""
    rig = Rig(folder, profile_of((4, 8, 8)), "tiles")
    with running(rig):
        rig.calibrate()
        rig.serve(samples)
        report = rig.provider.submit(rig.request()).path
    verify = ("auditor", "verify", report, "--home", rig.auditor.home)
    return {
        f"{name}_seconds": statistics.median(_sentinel(*arguments).seconds for _ in range(rounds))
        for name, arguments in (("help", ("--help",)), ("verify", verify))
    }


def memory_growth(folder: Path, samples: int) -> dict[str, float]:
    """Of an audit with the default detector, at Stable Diffusion's size."""
    rig = Rig(folder, profile_of(SHAPES["sd"]), "tiles")
    with running(rig):
        rig.calibrate()
    peaks = []
    for count in (samples, 10 * samples):
        # A fresh enclave, or the peak could be the calibration's.
        with running(rig) as enclave:
            rig.serve(count)
            provider = _sentinel("provider", "submit", rig.request(), "--home", rig.provider.home)
            auditor = _sentinel("auditor", "receive", "--home", rig.auditor.home)
            found = (provider.peak_mib, peak_mib(enclave), auditor.peak_mib)
        peaks.append(dict(zip(("provider", "enclave", "auditor"), found, strict=True)))
    growth = {f"{role}_memory_growth": peaks[1][role] / peaks[0][role] for role in peaks[0]}
    return {"memory_growth": max(growth.values())} | growth


def every_command(folder: Path, shape: str, samples: int) -> dict[str, float]:
    """Seconds for one audit of `samples` logs with the default detector, and to import ten."""
    rig = Rig(folder, profile_of(SHAPES[shape]), "tiles")
    with running(rig):
        rig.calibrate()
        rig.serve(samples)
        provider, auditor = rig.provider, rig.auditor
        homes = {"provider": provider.home, "auditor": auditor.home}
        policy, figures = policy_path(auditor.home, "auditor"), {}

        def command(role: str, name: str, *arguments: object) -> None:
            run = _sentinel(role, name, *arguments, "--home", homes[role])
            figures[f"{name}_command_seconds"] = run.seconds

        def call(name: str, work: Callable[[], object]) -> None:
            figures[f"{name}_call_seconds"] = seconds(work)

        command("provider", "describe")
        call("describe", provider.describe)
        command("provider", "submit", rig.request())
        command("auditor", "receive")
        request = rig.request()
        call("submit", lambda: provider.submit(request))
        call("receive", auditor.receive)
        (report,) = auditor.status()[-1].reports
        command("auditor", "verify", report)
        call("verify", lambda: auditor_client.verify(report, policy))
        command("auditor", "report", report, "--out", folder / "command.html")
        call("report", lambda: auditor_client.present(report, policy, out=folder / "call.html"))

    file = folder / "logs.safetensors"
    write_trajectory_file(file, rig.profile, list(islice(random_logs(rig.profile), _IMPORTED)))
    command("provider", "import", file, "--weights", policy)
    call("import", lambda: provider.import_traffic(file, weights=policy))
    return figures


def _sentinel(*arguments: object) -> _Run:
    began = time.perf_counter()
    command = [sys.executable, "-c", _SENTINEL, *map(str, arguments)]
    # With compiled modules, as after an install.
    environment = os.environ | {"PYTHONDONTWRITEBYTECODE": ""}
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    elapsed = time.perf_counter() - began
    # Synthetic logs may earn any verdict.
    if ended.returncode not in (0, 3, 4):
        raise RuntimeError(ended.stderr)
    return _Run(elapsed, peak_in(ended.stderr))
