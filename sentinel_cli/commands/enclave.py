"""`sentinel enclave`."""

import signal
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from enclave.runtime.names import GramineRuntime, RuntimeName
from sentinel_cli.options import Json, group
from sentinel_cli.output import Output, finish, note, show
from sentinel_core.errors import SentinelError
from sentinel_core.simulation import SIMULATION_NOTICE
from sentinel_host.gramine import INSPECTION_TIME_LIMIT_HOURS, default_build

if TYPE_CHECKING:
    from sentinel_host.gramine.image import Image

CollateralFile = Annotated[
    Path | None, typer.Option("--collateral", help="For SGX: a file with Intel's collateral.")
]
Pccs = Annotated[str | None, typer.Option("--pccs", help="For SGX: the URL of your PCCS.")]
PccsCertificate = Annotated[
    Path | None,
    typer.Option("--pccs-certificate", help="The PCCS's own TLS certificate, if self-signed."),
]
TcbStatuses = Annotated[
    list[str] | None,
    typer.Option("--tcb-status", help="For SGX: accept this TCB status besides UpToDate."),
]
Inspection = Annotated[
    bool, typer.Option("--inspection", help="The second enclave, which inspects weights.")
]
BUILD = default_build(inspection=False)

app = group("Build and run the appliance.")


@app.command()
def serve(
    cards: Annotated[
        list[Path] | None, typer.Argument(help="The cards of the parties to admit.")
    ] = None,
    listen: Annotated[str | None, typer.Option(help="Default: 127.0.0.1:50051.")] = None,
    state: Annotated[
        Path | None,
        typer.Option(help="The folder for baselines and reports. Default: enclave-state."),
    ] = None,
    inspection: Inspection = False,
    runtime: Annotated[RuntimeName, typer.Option(help="Only gramine-sgx protects.")] = "native",
    build: Annotated[Path | None, typer.Option(help=f"For Gramine. Default: {BUILD}.")] = None,
    collateral: CollateralFile = None,
    pccs: Pccs = None,
    pccs_certificate: PccsCertificate = None,
    metrics: Annotated[str | None, typer.Option(help="HOST:PORT for Prometheus.")] = None,
    relay_listen: Annotated[
        str | None, typer.Option(help="HOST:PORT or `off`. Default: two ports above --listen.")
    ] = None,
    grace: Annotated[
        int, typer.Option(min=0, max=86_400, help="Seconds that running audits get at a stop.")
    ] = 10,
    time_limit: Annotated[
        float | None,
        typer.Option(
            max=24 * 365,
            help=f"The most hours for one inspection. Default: {INSPECTION_TIME_LIMIT_HOURS:g}.",
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Serve audits until stopped. With --json, the log on stderr is JSON too."""
    from sentinel_host.gramine.collateral import collateral_source
    from sentinel_host.serving import serving

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with (
        suppress(KeyboardInterrupt),
        serving(
            cards or [],
            log=note,
            inspection=inspection,
            runtime=runtime,
            build=build,
            listen=listen,
            state=state,
            collateral=collateral_source(collateral, pccs, pccs_certificate),
            metrics=metrics,
            relay=relay_listen,
            grace_seconds=grace,
            time_limit_hours=time_limit,
            structured=as_json,
        ) as running,
    ):
        started = running.process.started
        lines = [f"Enclave {started.measurement} listens on {started.address}."]
        if running.relay:
            lines.append(f"Its relay, for offers and requests, listens on {running.relay}.")
        if running.metrics:
            lines.append(f"Its metrics are at http://{running.metrics}/metrics.")
        if started.simulated:
            lines.append(SIMULATION_NOTICE)
        fields = {
            "address": started.address,
            "relay": running.relay,
            "metrics": running.metrics,
            "measurement": started.measurement,
            "simulated": started.simulated,
        }
        show(Output(fields, lines), as_json)
        raise SentinelError(f"the enclave ended with status {running.process.wait()}")


@app.command()
def admit(
    card: Annotated[Path, typer.Argument(help="The card of a provider or an auditor.")],
    state: Annotated[Path, typer.Option(help="The enclave's state folder.")] = Path(
        "enclave-state"
    ),
    as_json: Json = False,
) -> None:
    """Admit a further party, without a restart and for good."""
    from sentinel_core.documents.identity import Card
    from sentinel_host import admitted

    party = Card.load(card)
    path = admitted.admit(party, state)
    lines = [
        f"Admitted the {party.role} {party.name}, with the key {party.key}.",
        f"A running enclave serves it within seconds. To undo this, delete {path}.",
    ]
    finish(Output({"card": path, "role": party.role, "key": party.key}, lines), as_json)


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
        out or default_build(inspection),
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
    pccs_certificate: PccsCertificate = None,
    out: Path = Path("collateral.json"),
    as_json: Json = False,
) -> None:
    """Fetch collateral into a file, for a host that reaches no PCCS."""
    from sentinel_host.gramine.collateral import describe_platform, pccs_source, save_collateral

    verified = save_collateral(pccs_source(pccs, pccs_certificate), quote, out)
    fields = {
        "collateral": out,
        "platform": verified.platform,
        "tcb_status": verified.tcb_status,
        "advisories": verified.advisories,
    }
    finish(Output(fields, [f"Wrote {out}.", describe_platform(verified)]), as_json)


@app.command()
def code(
    files: Annotated[bool, typer.Option("--files", help="List each file too.")] = False,
    as_json: Json = False,
) -> None:
    """Count the project's own code in each enclave."""
    from sentinel_host.own_code import own_code

    fields, lines = {}, []
    for name, inspection in (("log", False), ("inspection", True)):
        counts = own_code(inspection=inspection).lines()
        fields[name] = {"lines": sum(counts.values()), "files": counts}
        lines.append(f"The {name} enclave: {sum(counts.values()):,} lines in {len(counts)} files.")
        if files:
            lines += [f"{count:6} {file}" for file, count in counts.items()]
    finish(Output(fields, lines), as_json)


def _describe(image: "Image") -> Output:
    policy = image.policy_lines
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
