"""Floods an enclave of its own with strangers, and measures what that costs it and a tenant."""

import argparse
import json
import re
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import grpc
from throughput_parts.rig import Rig, profile_of

from sentinel_core.limits import LIMITS, MIB
from sentinel_core.v1 import enclave_pb2 as wire
from sentinel_host.process import EnclaveProcess

_HELLO = wire.ExchangeRequest(hello=bytes(32)).SerializeToString()
_SIZE = LIMITS.request_bytes
# What a stranger sends after its hello, before it falls silent.
FLOODS = {
    "silent": [],
    "large": [wire.ExchangeRequest(opening=bytes(_SIZE)).SerializeToString()],
    "too_large": [bytes(2 * _SIZE)],
    # Read as a tenant's frame, this would take many times its size.
    "many_fields": [wire.ExchangeRequest(segments=[b""]).SerializeToString() * (_SIZE // 2)],
}


def stranger(address: str, frames: list[bytes]) -> None:
    over = threading.Event()

    def sent() -> Iterator[bytes]:
        yield from (_HELLO, *frames)
        over.wait()

    options = [("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(address, options) as channel, suppress(grpc.RpcError):
        call: Any = channel.stream_stream("/sentinel_core.v1.EnclaveService/Exchange")
        try:
            list(call(sent(), timeout=10))
        finally:
            over.set()


def measure(folder: Path, frames: list[bytes], strangers: int) -> dict[str, object]:
    rig, lines, endings = Rig(folder, profile_of((4, 8, 8)), "tnc"), list[str](), Counter[str]()
    with EnclaveProcess(
        state=folder / "state",
        listen="127.0.0.1:0",
        admitted=rig.cards,
        log=lines.append,
        observe=lambda event: endings.update([getattr(event, "ending", "")]),
    ) as enclave:
        rig.connect(enclave.started.address)
        rig.calibrate()
        request, calm = rig.request(), _peak_mib(enclave.pid)
        with ThreadPoolExecutor(strangers) as pool:
            for _ in range(strangers):
                pool.submit(stranger, enclave.started.address, frames)
            while not (endings["busy"] or endings["refused"] or endings["broken"]):
                time.sleep(0.01)
            began = time.monotonic()
            rig.audit(request)
            seconds = time.monotonic() - began
        return {
            "calm_mib": calm,
            "peak_mib": _peak_mib(enclave.pid),
            "tenant_seconds": round(seconds, 1),
            "log_lines": len(lines),
        }


def _peak_mib(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) * 1024 // MIB


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--floods", nargs="+", choices=FLOODS, default=list(FLOODS))
    options = parser.parse_args()
    figures = {}
    for name in options.floods:
        with TemporaryDirectory() as folder:
            figures[name] = measure(Path(folder), FLOODS[name], strangers=64)
    lines = (f"{name:12} {each}" for name, each in figures.items())
    print(json.dumps(figures | {"simulated": True}) if options.json else "\n".join(lines))


if __name__ == "__main__":
    main()
