"""An enclave process. It ends when its standard input closes, so it never outlives its host.

1. Reads the host's settings, and sets up the runtime that the arguments name.
2. Makes the enclave's key and evidence. On SGX, gets collateral for it from the host.
3. Serves, until the host says to stop or goes away.
"""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType
from typing import cast

import msgspec

from enclave.protocol import Enclave
from enclave.runtime import gramine
from enclave.runtime.attestation_device import AttestationDevice
from enclave.runtime.base import Runtime
from enclave.runtime.host_messages import (
    Admit,
    Failed,
    HostCollateral,
    HostHandler,
    HostSettings,
    Quoted,
    Started,
    Stop,
    tell_host,
)
from enclave.runtime.native import native_runtime
from enclave.server import start_server
from enclave.work import WorkFactory
from sentinel_core.documents.exchange.evidence import SgxEvidence
from sentinel_core.encoding import decode
from sentinel_core.errors import InputError, SentinelError

_Order = cast(type[Admit | HostCollateral | Stop], Admit | HostCollateral | Stop)


def serve_host(
    arguments: list[str],
    work: WorkFactory,
    more_source: Sequence[ModuleType] = (),
    *,
    exchanges: int | None = None,
) -> int:
    """Runs an enclave that does this work, with at most so many `exchanges` at once.

    Under Gramine the arguments come from the measured manifest, never from the host.
    `more_source` holds the packages that the native runtime measures besides the log enclave's.
    """
    try:
        settings = decode(sys.stdin.readline(), HostSettings, "the host's settings")
        runtime = _runtime(arguments, settings, more_source)
        enclave = Enclave(runtime, settings.admitted, work)
        logging.basicConfig(handlers=[HostHandler()], level=logging.INFO)
        if isinstance(enclave.evidence, SgxEvidence):
            tell_host(Quoted(quote=enclave.evidence.quote))
            given = decode(sys.stdin.readline(), HostCollateral, "the host's collateral")
            _attach_collateral(enclave, given)
        server, address = start_server(
            enclave,
            settings.listen,
            observe=tell_host,
            exchanges=exchanges,
            time_limit_seconds=settings.time_limit_seconds,
        )
    except (SentinelError, OSError) as error:
        tell_host(Failed(reason=str(error)))
        return 1
    tell_host(
        Started(address=address, measurement=runtime.measurement, simulated=enclave.simulated)
    )
    server.stop(_obey_host(enclave)).wait()
    # An ordinary exit would wait for work that has lost its client, which can take hours.
    os._exit(0)


def _obey_host(enclave: Enclave) -> float:
    """Returns the time that running streams get. A host that died may soon have a successor."""
    for line in sys.stdin:
        try:
            order = decode(line, _Order, "the host's order")
            if isinstance(order, Stop):
                return order.grace_seconds
            if isinstance(order, Admit):
                enclave.admit(order.keys)
                logging.info("%d parties are admitted", len(set(order.keys)))
            else:
                _attach_collateral(enclave, order)
        except InputError as error:
            logging.warning("%s", error)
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


def _attach_collateral(enclave: Enclave, given: HostCollateral) -> None:
    if not isinstance(enclave.evidence, SgxEvidence):
        raise InputError("the host sent collateral, which a simulated enclave has no use for")
    enclave.evidence = msgspec.structs.replace(enclave.evidence, collateral=given.collateral)
