"""The command tree, and the one place where errors become exit codes."""

import io
import logging
import os
import sys
import traceback
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal, cast

import typer

from enclave.runtime.names import RuntimeName
from sentinel_cli.commands import auditor, enclave, provider, setup
from sentinel_cli.options import Detector, FalseAlarmRate, Json, Short, given_only, group
from sentinel_cli.output import ERROR, NOT_VERIFIABLE, USAGE, Output, finish, note, show
from sentinel_core.errors import SentinelError, VerificationError

_PROVIDER_EXTRA = ("accelerate", "diffusers", "matplotlib", "peft", "PIL", "torch", "transformers")

app = group("Audit a diffusion model for backdoors without seeing its weights, prompts or noise.")
app.command()(setup.keygen)
app.command()(setup.card)
app.add_typer(setup.policy_app, name="policy")
app.add_typer(provider.app, name="provider")
app.add_typer(auditor.app, name="auditor")
app.add_typer(enclave.app, name="enclave")


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"sentinel {version('backdoor-sentinel')}")
        raise typer.Exit


@app.callback()
def _global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", help="Print the version.", callback=_print_version, is_eager=True
        ),
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", help="Log each step, and show where an error arose.")
    ] = False,
) -> None:
    """`main` reads --verbose, since it may stand anywhere and must outlast the command."""


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(help="A new or empty folder. Default: sentinel-demo.")
    ] = None,
    runtime: Annotated[RuntimeName, typer.Option(help="Where the enclave runs.")] = "native",
    detox: Annotated[bool, typer.Option(help="End with a repair and its re-audit.")] = True,
    collateral: enclave.CollateralFile = None,
    pccs: enclave.Pccs = None,
    pccs_certificate: enclave.PccsCertificate = None,
    tcb_status: enclave.TcbStatuses = None,
    as_json: Json = False,
) -> None:
    """Audit and repair a small backdoored model, playing all three roles."""
    from sentinel_cli.demo.parties import Parties, fresh_folder
    from sentinel_cli.demo.story import Story
    from sentinel_host.gramine.collateral import collateral_source

    out = fresh_folder(out)
    source = collateral_source(collateral, pccs, pccs_certificate)
    parties = Parties(out, runtime, source, tcb_status or ())
    try:
        parties.start()
        result = Story(parties, out).tell(repair=detox)
    finally:
        parties.stop()
    finish(result, as_json)


@app.command()
def evaluate(
    calibration: Annotated[Path, typer.Option(help="Clean trajectories to fit on.")],
    clean: Annotated[Path, typer.Option(help="Other clean trajectories.")],
    triggered: Annotated[Path, typer.Option(help="Trajectories of triggered prompts.")],
    detector: Detector = None,
    false_alarm_rate: FalseAlarmRate = None,
    short: Short = False,
    as_json: Json = False,
) -> None:
    """Measure a detector on three trajectory files, with the enclave's own code."""
    from provider_client.evaluation import evaluate_files

    given = given_only(name=detector, false_alarm_rate=false_alarm_rate, short=short)
    found = evaluate_files(calibration, clean, triggered, **given)
    lines = [
        f"Detector {found.detector}, calibrated on {found.calibration_logs} logs",
        f"  AUROC           {found.auroc:.4f}",
        f"  detection rate  {found.detection_rate:.1%} of {found.triggered_logs} triggered",
        f"  false alarms    {found.false_alarm_rate:.1%} of {found.clean_logs} clean "
        f"(calibration expected {found.held_out_false_alarm_rate:.1%})",
    ]
    finish(Output(asdict(found), lines), as_json)


@app.command()
def digest(
    model: Annotated[str, typer.Argument(help="A hub name, a folder or a file.")],
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"], typer.Option(help="The precision to load it in.")
    ] = "float32",
    as_json: Json = False,
) -> None:
    """Print a model's digest, by which offers and reports name it."""
    from provider_client import digest_of_model

    found = digest_of_model(model, dtype=dtype)
    finish(Output({"model_digest": found, "dtype": dtype}, [found]), as_json)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {record.getMessage()}")


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # A prompt that the terminal cannot encode must not cost the user the verdict.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    verbose = "--verbose" in arguments
    arguments = [each for each in arguments if each != "--verbose"]
    for logger in map(logging.getLogger, ("auditor_client", "provider_client", "sentinel_core")):
        logger.handlers = [_Notes()]
        logger.setLevel(logging.DEBUG if verbose else logging.INFO)
    try:
        sys.exit(app(arguments, prog_name="sentinel", standalone_mode=False))
    except typer.TyperException as error:
        cast(Any, error).show()
        kind, message, code = "UsageError", error.format_message(), USAGE
    except (SentinelError, OSError) as error:
        kind, message = type(error).__name__, " ".join(str(error).splitlines())
        code = NOT_VERIFIABLE if isinstance(error, VerificationError) else ERROR
        if verbose:
            for line in "".join(traceback.format_exception(error)).splitlines():
                note(line)
        note(f"error: {message}")
    except ModuleNotFoundError as error:
        missing = str(error.name).partition(".")[0]
        if missing not in _PROVIDER_EXTRA:
            raise
        kind, code = "InputError", ERROR
        message = f'this needs {missing}; in the clone, run `pip install ".[provider]"`'
        note(f"error: {message}")
    # Of the processes of a launch, only the first speaks on stdout.
    if "--json" in arguments and os.environ.get("RANK", "0") == "0":
        show(Output({"error": kind, "message": message}, []), as_json=True)
    sys.exit(code)
