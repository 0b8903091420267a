"""Start-up time and throughput of the enclave under gramine-direct, beside native.

The runtimes take turns within each round, so that other load on the machine hits both alike.
"""

import argparse
import os
import statistics
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from throughput_parts.audits import running, seconds
from throughput_parts.rig import SHAPES, Rig, profile_of

from enclave.runtime.names import RuntimeName
from sentinel_core.limits import MIB
from sentinel_host.gramine.image import Image
from sentinel_host.process import prepare_image

RUNTIMES: tuple[RuntimeName, ...] = ("native", "gramine-direct")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--samples", type=int, default=300)
    options = parser.parse_args()
    results: dict[RuntimeName, list[dict[str, float]]] = {runtime: [] for runtime in RUNTIMES}
    with TemporaryDirectory() as scratch:
        folder, profile = Path(scratch), profile_of(SHAPES["sd"])
        images = {runtime: prepare_image(runtime, folder / runtime) for runtime in RUNTIMES}
        rigs = {runtime: Rig(folder / f"rig-{runtime}", profile, "tiles") for runtime in RUNTIMES}
        for runtime, rig in rigs.items():
            with running(rig, images[runtime]):
                rig.calibrate()
                rig.serve(options.samples)
        mib = 2 * options.samples * profile.calls * profile.frame_bytes / MIB
        for number in range(options.rounds):
            for runtime in RUNTIMES[:: -1 if number % 2 else 1]:
                results[runtime].append(measure(rigs[runtime], images[runtime], mib))
    print_table(*results.values())
    print(f"\n{os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}; median (range)")


def measure(rig: Rig, image: Image | None, sent: float) -> dict[str, float]:
    launched = time.perf_counter()
    with running(rig, image) as enclave:
        start_seconds, start_cpu = time.perf_counter() - launched, cpu_seconds(enclave.pid)
        audit_seconds = seconds(partial(rig.audit, rig.request()))
        audit_cpu = cpu_seconds(enclave.pid) - start_cpu
    return {
        "start, s": start_seconds,
        "start, CPU s": start_cpu,
        "audit, MiB/s": sent / audit_seconds,
        "audit, MiB per CPU s of the enclave": sent / audit_cpu,
    }


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def print_table(native: list[dict[str, float]], direct: list[dict[str, float]]) -> None:
    print("| | native | gramine-direct | ratio within a round |\n|---|---|---|---|")
    for name in native[0]:
        columns = [[each[name] for each in rounds] for rounds in (native, direct)]
        columns.append([after / before for before, after in zip(*columns, strict=True)])
        cells = [f"{statistics.median(c):.3g} ({min(c):.3g} to {max(c):.3g})" for c in columns]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
