"""The speed and memory of audits, with the enclave in its own process."""

import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np

from sentinel_core.limits import LIMITS
from sentinel_host.gramine.image import Image
from sentinel_host.process import EnclaveProcess
from throughput_parts.peers import peer_channel, send_bare, send_plain
from throughput_parts.rig import SHAPES, Rig, profile_of, random_logs


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def cpu_seconds(work: Callable[[], object], other: int | None = None) -> float:
    """Of this process, and of the one with the id `other`."""

    def used() -> float:
        fields = Path(f"/proc/{other}/stat").read_text().rpartition(")")[2].split() if other else []
        return time.process_time() + sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")

    began = used()
    work()
    return used() - began


@contextmanager
def running(rig: Rig, image: Image | None = None) -> Iterator[EnclaveProcess]:
    with EnclaveProcess(
        state=rig.folder / "state",
        listen="127.0.0.1:0",
        admitted=rig.cards,
        log=lambda _: None,
        image=image,
    ) as enclave:
        rig.connect(enclave.started.address)
        yield enclave


def speed(folder: Path, shape: str, samples: int, rounds: int) -> dict[str, float]:
    """Medians of ratios within a round, so that other load on the machine hits both sides."""
    profile = profile_of(SHAPES[shape])
    tnc, tiles = (Rig(folder / name, profile, name) for name in ("tnc", "tiles"))
    files = [folder / f"{number}.npy" for number in range(samples)]
    for path, log in zip(files, islice(random_logs(profile), samples), strict=True):
        np.save(path, log.prediction)
    # `tnc` needs the predictions, and `tiles` the samples too.
    size = samples * profile.calls * profile.frame_bytes
    found = []
    with running(tnc), running(tiles), peer_channel() as peer:
        for rig in (tnc, tiles):
            rig.calibrate()
            rig.serve(samples)
        for _ in range(rounds):
            plain = seconds(partial(send_plain, peer, files))
            paper = seconds(partial(tnc.audit, tnc.request()))
            bare = seconds(partial(send_bare, peer, size))
            default = seconds(partial(tiles.audit, tiles.request()))
            bare_twice = seconds(partial(send_bare, peer, 2 * size))
            found.append(
                {
                    "speedup_over_plain": plain / paper,
                    "share_of_bare_grpc": bare / paper,
                    "default_share_of_bare_grpc": bare_twice / default,
                    "tnc_logs_per_second": samples / paper,
                    "default_logs_per_second": samples / default,
                }
            )
    return {key: statistics.median(each[key] for each in found) for key in found[0]}


def enclave_peak(folder: Path) -> dict[str, float]:
    """With as many streams as it serves at once, all of FLUX-sized logs."""
    rig = Rig(folder, profile_of(SHAPES["flux"]), "tiles")
    with running(rig) as enclave:
        rig.calibrate()
        rig.serve(10)
        with ThreadPoolExecutor(LIMITS.streams) as pool:
            list(pool.map(rig.provider.submit, [rig.request() for _ in range(LIMITS.streams)]))
        return {"enclave_peak_mib": peak_mib(enclave)}


def peak_mib(enclave: EnclaveProcess) -> float:
    return peak_in(Path(f"/proc/{enclave.pid}/status").read_text())


def peak_in(status: str) -> float:
    return int(re.findall(r"VmHWM:\s+(\d+)", status)[-1]) / 1024
