"""An enclave process. It serves until its standard input closes, so it never outlives its host."""

import logging
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

import msgspec

from enclave import gramine
from enclave.attestation_device import AttestationDevice
from enclave.runtime import Runtime, native_runtime
from enclave.server import start_server
from enclave.service import Enclave
from enclave.session import WorkFactory
from enclave.startup import Failed, HostCollateral, HostSettings, Quoted, Started
from sentinel_core.encoding import Record, decode, encode
from sentinel_core.errors import InputError, SentinelError
from sentinel_core.evidence import SgxEvidence

GRACE_SECONDS = 10


def serve_host(
    arguments: list[str], work: WorkFactory, more_source: Sequence[ModuleType] = ()
) -> int:
    """Under Gramine the arguments come from the measured manifest, never from the host.

    `more_source` holds the packages that the native runtime measures besides the log enclave's.
    """
    try:
        settings = decode(sys.stdin.readline(), HostSettings, "the host's settings")
        runtime = _runtime(arguments, settings, more_source)
        enclave = Enclave(runtime, settings.admitted, work)
        mark = "simulated enclave" if enclave.simulated else "enclave"
        logging.basicConfig(
            stream=sys.stdout, level=logging.INFO, format=f"{mark}: %(levelname)s: %(message)s"
        )
        if isinstance(enclave.evidence, SgxEvidence):
            _tell_host(Quoted(quote=enclave.evidence.quote))
            _attach_collateral(enclave, sys.stdin.readline())
        server, address = start_server(enclave, settings.listen)
    except (SentinelError, OSError) as error:
        _tell_host(Failed(reason=str(error)))
        return 1
    _tell_host(
        Started(address=address, measurement=runtime.measurement, simulated=enclave.simulated)
    )
    for line in sys.stdin:
        try:
            _attach_collateral(enclave, line)
        except InputError as error:
            logging.warning("%s", error)
    server.stop(GRACE_SECONDS).wait()
    return 0


def _runtime(
    arguments: list[str], settings: HostSettings, more_source: Sequence[ModuleType]
) -> Runtime:
    device = AttestationDevice(gramine.DEVICE)
    match arguments:
        case []:
            return native_runtime(Path(settings.state), more_source)
        case ["gramine-direct", measurement]:
            return gramine.direct_runtime(device, gramine.STATE, measurement)
        case ["gramine-sgx"]:
            return gramine.sgx_runtime(device, gramine.STATE)
    raise InputError(f"there is no runtime {' '.join(arguments)}")


def _attach_collateral(enclave: Enclave, line: str) -> None:
    if not isinstance(enclave.evidence, SgxEvidence):
        raise InputError("the host sent a further line, which a simulated enclave has no use for")
    collateral = decode(line, HostCollateral, "the host's collateral").collateral
    enclave.evidence = msgspec.structs.replace(enclave.evidence, collateral=collateral)


def _tell_host(message: Record) -> None:
    print(encode(message).decode(), flush=True)
