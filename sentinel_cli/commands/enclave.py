"""`sentinel enclave`."""

import signal
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enclave.runtime.names import GramineRuntime, RuntimeName
from sentinel_cli.options import Json, group
from sentinel_cli.output import Output, finish, note, show
from sentinel_core.errors import InputError, SentinelError
from sentinel_core.simulation import SIMULATION_NOTICE

if TYPE_CHECKING:
    from sentinel_host.gramine.image import Image

CollateralFile = Annotated[
    Path | None, typer.Option("--collateral", help="For SGX: a file with Intel's collateral.")
]
Pccs = Annotated[str | None, typer.Option("--pccs", help="For SGX: the URL of your PCCS.")]
TcbStatuses = Annotated[
    list[str] | None,
    typer.Option("--tcb-status", help="For SGX: accept this TCB status besides UpToDate."),
]
Inspection = Annotated[
    bool, typer.Option("--inspection", help="The second enclave, which inspects weights.")
]
BUILD = Path("enclave-build")
INSPECTION_BUILD = Path("inspection-build")

app = group("Build and run the appliance.")


@app.command()
def serve(
    cards: Annotated[list[Path], typer.Argument(help="The cards of all parties to admit.")],
    listen: Annotated[str | None, typer.Option(help="Default: 127.0.0.1:50051.")] = None,
    state: Annotated[
        Path | None, typer.Option(help="For baselines and reports. Default: enclave-state.")
    ] = None,
    inspection: Inspection = False,
    runtime: Annotated[RuntimeName, typer.Option(help="Only gramine-sgx protects.")] = "native",
    build: Annotated[Path | None, typer.Option(help=f"For Gramine. Default: {BUILD}.")] = None,
    collateral: CollateralFile = None,
    pccs: Pccs = None,
    metrics: Annotated[str | None, typer.Option(help="HOST:PORT for Prometheus.")] = None,
    grace: Annotated[
        int, typer.Option(min=0, max=86_400, help="Seconds that running audits get at a stop.")
    ] = 10,
    as_json: Json = False,
) -> None:
    """Serve audits until stopped. With --json, the log on stderr is JSON too."""
    from sentinel_core.documents.identity import Card
    from sentinel_core.verify.policy import DEFAULT_ADDRESS, inspection_beside
    from sentinel_host.gramine.collateral import collateral_source
    from sentinel_host.gramine.image import Image
    from sentinel_host.metrics import Metrics
    from sentinel_host.process import EnclaveProcess

    admitted = [Card.load(card) for card in cards]
    folder = build or (INSPECTION_BUILD if inspection else BUILD)
    image = Image.load(folder) if build or runtime != "native" else None
    if image and image.runtime != runtime:
        raise InputError(f"{image.folder} was built for --runtime {image.runtime}, not {runtime}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    state = state or Path("inspection-state" if inspection else "enclave-state")
    counted = Metrics(state)
    with (
        suppress(KeyboardInterrupt),
        # Outside the process, so that the metrics last until its last stream has ended.
        ExitStack() as scraping,
        EnclaveProcess(
            state=state,
            listen=listen
            or (inspection_beside(DEFAULT_ADDRESS) if inspection else DEFAULT_ADDRESS),
            inspection=inspection,
            admitted=admitted,
            log=note,
            structured=as_json,
            observe=counted.observe,
            grace_seconds=grace,
            image=image,
            collateral=collateral_source(collateral, pccs),
        ) as process,
    ):
        started = process.started
        lines = [f"Enclave {started.measurement} listens on {started.address}."]
        if metrics:
            metrics = scraping.enter_context(counted.serving(metrics, started, process.pid))
            lines.append(f"Its metrics are at http://{metrics}/metrics.")
        if started.simulated:
            lines.append(SIMULATION_NOTICE)
        fields = {
            "address": started.address,
            "metrics": metrics,
            "measurement": started.measurement,
            "simulated": started.simulated,
        }
        show(Output(fields, lines), as_json)
        raise SentinelError(f"the enclave ended with status {process.wait()}")


@app.command()
def build(
    out: Annotated[Path | None, typer.Option(help=f"A new folder. Default: {BUILD}.")] = None,
    inspection: Inspection = False,
    runtime: GramineRuntime = "gramine-sgx",
    key: Annotated[
        Path | None, typer.Option(help="Sign with this key. Needed to serve, not to measure.")
    ] = None,
    version: Annotated[int, typer.Option(help="The enclave's security version, ISVSVN.")] = 1,
    memory_gib: Annotated[
        int | None, typer.Option(help="A power of two. Default: 4; 32 to inspect.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Build the enclave for Gramine from this installation."""
    from sentinel_host.gramine.build import build_image

    image = build_image(
        out or (INSPECTION_BUILD if inspection else BUILD),
        runtime,
        inspection=inspection,
        version=version,
        memory_gib=memory_gib,
        key=key,
        log=note,
    )
    finish(_describe(image), as_json)


@app.command()
def measure(folder: Annotated[Path, typer.Argument()] = BUILD, as_json: Json = False) -> None:
    """Print a build's measurement, and the policy lines that pin it."""
    from sentinel_host.gramine.image import Image

    image = Image.load(folder)
    image.require_intact()
    finish(_describe(image), as_json)


@app.command()
def lint(
    path: Annotated[Path, typer.Argument(help="A build, or a rendered manifest.")] = BUILD,
    as_json: Json = False,
) -> None:
    """Refuse a manifest with any option that is insecure on SGX."""
    from sentinel_host.gramine.image import MANIFEST, read_manifest
    from sentinel_host.gramine.lint import require_secure

    manifest = path / MANIFEST if path.is_dir() else path
    require_secure(read_manifest(manifest))
    finish(Output({"manifest": manifest}, [f"{manifest} has no insecure option."]), as_json)


@app.command()
def collateral(
    quote: Annotated[Path, typer.Argument(help="The file `quote` in the enclave's state folder.")],
    pccs: Annotated[str, typer.Option(help="The URL of your PCCS.")],
    out: Path = Path("collateral.json"),
    as_json: Json = False,
) -> None:
    """Fetch collateral into a file, for a host that reaches no PCCS."""
    from sentinel_core.encoding import encode_for_people
    from sentinel_core.files import write_atomically
    from sentinel_host.gramine.collateral import current_collateral, describe_platform, pccs_source

    fetched, verified = current_collateral(pccs_source(pccs), quote.read_bytes())
    write_atomically(out, [encode_for_people(fetched)])
    fields = {
        "collateral": out,
        "platform": verified.platform,
        "tcb_status": verified.tcb_status,
        "advisories": verified.advisories,
    }
    finish(Output(fields, [f"Wrote {out}.", describe_platform(verified)]), as_json)


def _describe(image: "Image") -> Output:
    policy = [
        "[simulated]" if image.simulated else "[sgx]",
        f'measurements = ["{image.measurement}"]',
    ]
    fields = {
        "build": image.folder,
        "runtime": image.runtime,
        "measurement": image.measurement,
        "simulated": image.simulated,
        "signed": image.signed,
        "policy": "\n".join(policy),
    }
    kind = "the SIMULATED measurement" if image.simulated else "MRENCLAVE"
    lines = [f"{image.folder} has {kind} {image.measurement}."]
    if not (image.simulated or image.signed):
        lines.append("It is not signed, so it can be compared but not served.")
    return Output(fields, [*lines, "A policy pins it with:", "", *policy])
