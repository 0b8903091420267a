"""`sentinel provider locate`, `detox` and `watch`."""

import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sentinel_cli.options import HERE, Device, EnclaveAddress, Home, Json, ModelLocation, given_only
from sentinel_cli.output import ERROR, INCOMPLETE, Result, finish, note, progress_bars

if TYPE_CHECKING:
    from provider_client.ledger import RepairEnding

SuspectReport = Annotated[
    Path | None, typer.Argument(help="A `suspect` report. Default: the latest finding.")
]
Reference = Annotated[
    str | None, typer.Option(help="A trusted pipeline, or a folder of images. Default: none.")
]
Lora = Annotated[bool, typer.Option("--lora", help="Write a LoRA in place of a whole model.")]
_SIMULATED = "The report came from a SIMULATED enclave."
_HOOK_SECONDS = 600


def locate(
    report: SuspectReport = None,
    model: ModelLocation = None,
    device: Device = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Show which characters of the flagged prompts are the trigger. Nothing is sent."""
    from auditor_client import verify
    from provider_client import Provider, locate_triggers
    from sentinel_cli.provider_defaults import latest_finding

    provider = Provider(home)
    report = report or latest_finding(provider)
    simulated = verify(report, provider.policy).report.simulated
    found, lines = [], []
    for each in locate_triggers(provider, report, model, device=device):
        triggers = [each.prompt[start:end] for start, end in each.spans]
        found.append({"prompt": each.prompt, "spans": each.spans, "triggers": triggers})
        lines.append(each.prompt)
        lines += [
            f"  trigger at characters {start} to {end - 1}: {trigger!a}"
            for trigger, (start, end) in zip(triggers, each.spans, strict=True)
        ] or ["  no trigger found"]
    lines += [_SIMULATED] * simulated
    finish(Result({"simulated": simulated, "prompts": found}, lines), as_json)


def detox(
    report: SuspectReport = None,
    model: ModelLocation = None,
    out: Annotated[
        Path | None, typer.Option(help="A new folder. Default: repairs/REQUEST/model.")
    ] = None,
    method: Annotated[
        Literal["default", "paper"], typer.Option(help="`paper` is TNC-Detox as published.")
    ] = "default",
    reference: Reference = None,
    variants: Annotated[
        Path | None, typer.Option(help="A list of prompts that contain the flagged ones.")
    ] = None,
    language_model: Annotated[
        str | None, typer.Option(help="Writes the variants: a hub name or a folder.")
    ] = None,
    lora: Lora = False,
    decoupling: Annotated[bool | None, typer.Option(help="The paper's second loss.")] = None,
    all_steps: Annotated[bool | None, typer.Option(help="Train outside the window too.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="Default: the method's.")] = None,
    steps: Annotated[int | None, typer.Option(help="Default: the method's.")] = None,
    mixed_precision: Literal["no", "fp16", "bf16"] | None = None,
    gradient_checkpointing: bool | None = None,
    seed: int | None = None,
    device: Device = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Repair the model that a report found suspect, into a new folder."""
    from provider_client import Provider, detox_model
    from provider_client.detox.settings import DetoxSettings, Sources
    from sentinel_cli.provider_defaults import latest_finding
    from sentinel_core.encoding import decode, encode

    given = given_only(
        method=method,
        lora=lora,
        decoupling=decoupling,
        all_steps=all_steps,
        learning_rate=learning_rate,
        steps=steps,
        mixed_precision=mixed_precision,
        gradient_checkpointing=gradient_checkpointing,
        seed=seed,
    )
    provider = Provider(home)
    with progress_bars() as progress:
        ending = detox_model(
            provider,
            report or latest_finding(provider),
            model,
            out=out,
            settings=decode(encode(given), DetoxSettings, "the settings"),
            sources=Sources(reference=reference, variants=variants, language_model=language_model),
            device=device,
            progress=progress,
        )
    if ending:
        finish(_summarise(ending), as_json)


def watch(
    hook: Annotated[
        str | None, typer.Option(help="A command that gets each outcome as JSON on its input.")
    ] = None,
    interval: Annotated[float, typer.Option(min=1, help="Seconds between looks.")] = 30,
    once: Annotated[bool, typer.Option("--once", help="Look once, and exit.")] = False,
    model: ModelLocation = None,
    reference: Reference = None,
    lora: Lora = False,
    device: Device = None,
    enclave: EnclaveAddress = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Run detox on each new `suspect` report. It puts no weights into service."""
    from provider_client import Provider, watch_once
    from provider_client.detox.settings import DetoxSettings, Sources

    command, provider, results = _hook_command(hook), Provider(home, enclave=enclave), []

    def announce(ending: "RepairEnding") -> bool:
        result = _summarise(ending)
        for line in result.lines:
            note(line)
        told = not command or _run_hook(command, ending)
        results.extend([result] * told)
        return told

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        while True:
            watch_once(
                provider,
                announce,
                model=model,
                settings=DetoxSettings(lora=lora),
                sources=Sources(reference=reference),
                device=device,
            )
            if once:
                break
            time.sleep(interval)
    waiting = len(provider.ledger.unrepaired()) + len(provider.ledger.unannounced())
    fields = {"repairs": [result.fields for result in results], "waiting": waiting}
    code = max([result.code for result in results] + [INCOMPLETE if waiting else 0])
    finish(Result(fields, [f"Handled {len(results)} reports; {waiting} wait."], code), as_json)


def _hook_command(hook: str | None) -> list[str]:
    try:
        command = shlex.split(hook or "")
    except ValueError as error:
        raise typer.BadParameter(f"--hook: {error}") from None
    if command and not shutil.which(command[0]):
        raise typer.BadParameter(f"--hook: there is no program {command[0]}")
    return command


def _run_hook(command: list[str], ending: "RepairEnding") -> bool:
    from sentinel_core.encoding import encode

    try:
        finished = subprocess.run(
            command, input=encode(ending), capture_output=True, timeout=_HOOK_SECONDS, check=False
        )
        sys.stderr.write((finished.stdout + finished.stderr).decode(errors="replace"))
        finished.check_returncode()
    except (OSError, subprocess.SubprocessError) as error:
        note(f"warning: the hook failed, and will be run again: {error}")
        return False
    return True


def _summarise(ending: "RepairEnding") -> Result:
    from msgspec.structs import asdict

    if ending.error:
        return Result(asdict(ending), [f"{ending.request}: no repair: {ending.error}"], ERROR)
    lines = [
        f"{ending.request}: wrote the repair to {ending.model}. It is not in service.",
        f"Look at {ending.picture}, then send {ending.offer} to the auditor for a re-audit.",
    ]
    if ending.converged is False:
        lines.append("Training ended before its own check found the trigger gone.")
    lines += [_SIMULATED] * ending.simulated
    return Result(asdict(ending), lines, INCOMPLETE if ending.converged is False else 0)
