"""Serves an enclave, as `sentinel enclave serve` does.

1. Fills in the defaults of the log enclave or of the inspection enclave.
2. Under Gramine, loads the build and checks that it is for the runtime that was named.
3. Starts the enclave's process, and on SGX gives it collateral.
4. Beside the log enclave, serves the relay. Admits further parties as their cards turn up.
5. Serves the metrics, until the enclave's last stream has ended.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from enclave.runtime.names import RuntimeName
from sentinel_core.documents.identity import Card
from sentinel_core.errors import InputError
from sentinel_core.verify.policy import DEFAULT_ADDRESS, inspection_beside, relay_beside
from sentinel_host.admitted import Admitted
from sentinel_host.gramine import INSPECTION_TIME_LIMIT_HOURS, default_build
from sentinel_host.gramine.collateral import CollateralSource
from sentinel_host.gramine.image import Image
from sentinel_host.metrics import Metrics
from sentinel_host.process import EnclaveProcess
from sentinel_host.relay import serve_relay


@dataclass(frozen=True)
class Serving:
    """A running enclave, and the addresses of its metrics and its relay if those are served."""

    process: EnclaveProcess
    metrics: str | None
    relay: str | None


@contextmanager
def serving(
    cards: Sequence[Path],
    *,
    log: Callable[[str], None],
    inspection: bool = False,
    runtime: RuntimeName = "native",
    build: Path | None = None,
    listen: str | None = None,
    state: Path | None = None,
    collateral: CollateralSource | None = None,
    metrics: str | None = None,
    relay: str | None = None,
    grace_seconds: float = 0,
    time_limit_hours: float | None = None,
    structured: bool = False,
) -> Iterator[Serving]:
    """An enclave for the owners of these cards and of admitted ones, while the block runs.

    `relay` is the relay's address, or "off". By default it is two ports above the enclave's.
    """
    named = [Card.load(card) for card in cards]
    if inspection and relay not in (None, "off"):
        raise InputError("the relay is served beside the log enclave; leave out --relay-listen")
    if time_limit_hours is not None and not (inspection and time_limit_hours > 0):
        raise InputError("--time-limit takes a number of hours above 0, and needs --inspection")
    image = None
    if build or runtime != "native":
        image = Image.load(build or default_build(inspection))
        if image.runtime != runtime:
            raise InputError(
                f"{image.folder} was built for --runtime {image.runtime}, not {runtime}"
            )
    state = state or Path("inspection-state" if inspection else "enclave-state")
    listen = listen or (inspection_beside(DEFAULT_ADDRESS) if inspection else DEFAULT_ADDRESS)
    warnings: list[str] = []
    counted, admitted = Metrics(state), Admitted(named, state, warnings.append)
    if not admitted.cards:
        raise InputError("no party is admitted; name the cards of a provider and an auditor")
    with (
        # Outside the process, so that the metrics last until its last stream has ended.
        ExitStack() as scraping,
        EnclaveProcess(
            state=state,
            listen=listen,
            inspection=inspection,
            admitted=admitted.cards,
            log=log,
            structured=structured,
            observe=counted.observe,
            grace_seconds=grace_seconds,
            time_limit_hours=time_limit_hours or INSPECTION_TIME_LIMIT_HOURS,
            image=image,
            collateral=collateral,
        ) as process,
        admitted.following(process.admit),
        ExitStack() as relaying,
    ):
        admitted.warn = process.warn
        for warning in warnings:
            process.warn(warning)
        relay = None if inspection or relay == "off" else relay or relay_beside(listen)
        if relay:
            try:
                server, relay = serve_relay(state / "relay", relay, admitted.keys)
                relaying.callback(lambda: server.stop(0).wait())
            except InputError as error:
                # Audits need no relay, and a released setup may have that port in use.
                process.warn(f"there is no relay, so the parties must pass files: {error}")
                relay = None
        if metrics:
            metrics = scraping.enter_context(counted.serving(metrics, process.started, process.pid))
        yield Serving(process, metrics, relay)
