"""The command tree, and the one place where errors become exit codes."""

import io
import logging
import os
import sys
from pathlib import Path
from typing import Annotated, Any, cast

import typer

from enclave.runtime_names import RuntimeName
from sentinel_cli import auditor_commands, enclave_commands, provider_commands, setup_commands
from sentinel_cli.options import Detector, FalseAlarmRate, Json, Short, given_only, group
from sentinel_cli.output import ERROR, NOT_VERIFIABLE, USAGE, Result, finish, note, show
from sentinel_core.errors import SentinelError, VerificationError

_PROVIDER_EXTRA = ("accelerate", "diffusers", "matplotlib", "peft", "PIL", "torch", "transformers")

app = group("Audit a diffusion model for backdoors without seeing its weights, prompts or noise.")
app.command()(setup_commands.keygen)
app.add_typer(setup_commands.policy_app, name="policy")
app.add_typer(provider_commands.app, name="provider")
app.add_typer(auditor_commands.app, name="auditor")
app.add_typer(enclave_commands.app, name="enclave")


@app.command()
def demo(
    out: Annotated[
        Path | None, typer.Option(help="A new or empty folder. Default: sentinel-demo.")
    ] = None,
    runtime: Annotated[RuntimeName, typer.Option(help="Where the enclave runs.")] = "native",
    detox: Annotated[bool, typer.Option(help="End with a repair and its re-audit.")] = True,
    collateral: enclave_commands.CollateralFile = None,
    pccs: enclave_commands.Pccs = None,
    tcb_status: enclave_commands.TcbStatuses = None,
    as_json: Json = False,
) -> None:
    """Audit and repair a small backdoored model, playing all three roles."""
    from sentinel_cli.demo.parties import Parties, fresh_folder
    from sentinel_cli.demo.story import Story
    from sentinel_cli.gramine.collateral import collateral_source

    out = fresh_folder(out)
    parties = Parties(out, runtime, collateral_source(collateral, pccs), tcb_status or ())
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
    from sentinel_cli.evaluation import evaluate_files

    given = given_only(name=detector, false_alarm_rate=false_alarm_rate, short=short)
    finish(evaluate_files(calibration, clean, triggered, **given), as_json)


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        note(f"{record.levelname.lower()}: {record.getMessage()}")


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # A prompt that the terminal cannot encode must not cost the user the verdict.
    cast(io.TextIOWrapper, sys.stdout).reconfigure(errors="backslashreplace")
    for logger in map(logging.getLogger, ("provider_client", "sentinel_core")):
        logger.handlers, logger.level = [_Notes()], logging.INFO
    try:
        sys.exit(app(arguments, prog_name="sentinel", standalone_mode=False))
    except typer.TyperException as error:
        cast(Any, error).show()
        kind, message, code = "UsageError", error.format_message(), USAGE
    except (SentinelError, OSError) as error:
        kind, message = type(error).__name__, " ".join(str(error).splitlines())
        code = NOT_VERIFIABLE if isinstance(error, VerificationError) else ERROR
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
        show(Result({"error": kind, "message": message}, []), as_json=True)
    sys.exit(code)
