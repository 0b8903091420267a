"""`sentinel provider locate`, `detox` and `watch`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from sentinel_cli.options import HERE, Device, EnclaveAddress, Home, Json, ModelLocation, given_only
from sentinel_cli.output import ERROR, INCOMPLETE, Output, finish, note, progress_bars
from sentinel_cli.rounds import HookCommand, Interval, Once, hook_of, repeat

if TYPE_CHECKING:
    from provider_client.ledger import RepairEnding

SuspectReport = Annotated[
    Path | None, typer.Argument(help="A `suspect` report. Default: the latest finding.")
]
Reference = Annotated[
    str | None, typer.Option(help="A trusted pipeline, or a folder of images. Default: none.")
]
Parent = Annotated[
    str | None, typer.Option(help="Where the offer's parent is. Default: as described.")
]
Lora = Annotated[
    bool,
    typer.Option("--lora", help="Write a LoRA in place of a whole model. A LoRA always gives one."),
]
_SIMULATED = "The report came from a SIMULATED enclave."


def locate(
    report: SuspectReport = None,
    model: ModelLocation = None,
    parent: Parent = None,
    device: Device = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Show which characters of the flagged prompts are the trigger. Nothing is sent."""
    from auditor_client import verify
    from provider_client import Provider, locate_triggers
    from provider_client.requests.pending import latest_finding

    provider = Provider(home)
    report = report or latest_finding(provider)
    simulated = verify(report, provider.policy).report.simulated
    found, lines = [], []
    for each in locate_triggers(provider, report, model, parent=parent, device=device):
        triggers = [each.prompt[start:end] for start, end in each.spans]
        found.append({"prompt": each.prompt, "spans": each.spans, "triggers": triggers})
        lines.append(each.prompt)
        lines += [
            f"  trigger at characters {start} to {end - 1}: {trigger!a}"
            for trigger, (start, end) in zip(triggers, each.spans, strict=True)
        ] or ["  no trigger found"]
    if simulated:
        lines.append(_SIMULATED)
    finish(Output({"simulated": simulated, "prompts": found}, lines), as_json)


def detox(
    report: SuspectReport = None,
    model: ModelLocation = None,
    parent: Parent = None,
    fault: Annotated[
        str | None,
        typer.Option(help="Of several models at fault, the digest of one. Default: the next."),
    ] = None,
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
    batch_size: Annotated[int | None, typer.Option(help="Default: the method's.")] = None,
    mixed_precision: Literal["no", "fp16", "bf16"] | None = None,
    gradient_checkpointing: Annotated[
        bool | None, typer.Option(help="Saves memory. Default: on from a billion parameters.")
    ] = None,
    seed: int | None = None,
    device: Device = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Repair the model that a report found suspect, into a new folder."""
    from provider_client import Provider, detox_model
    from provider_client.repair.finding import open_report
    from provider_client.repair.run import unrepaired_models
    from provider_client.repair.settings import DetoxSettings, Sources
    from provider_client.requests.pending import latest_finding

    given = given_only(
        method=method,
        lora=lora,
        decoupling=decoupling,
        all_steps=all_steps,
        learning_rate=learning_rate,
        steps=steps,
        batch_size=batch_size,
        mixed_precision=mixed_precision,
        gradient_checkpointing=gradient_checkpointing,
        seed=seed,
    )
    provider = Provider(home)
    report = report or latest_finding(provider)
    with progress_bars() as progress:
        ending = detox_model(
            provider,
            report,
            model,
            parent=parent,
            fault=fault,
            out=out,
            settings=DetoxSettings(**given),
            sources=Sources(reference=reference, variants=variants, language_model=language_model),
            device=device,
            progress=progress,
        )
    if ending:
        for each in unrepaired_models(open_report(provider, report)):
            note(f"The model {each.digest[:16]} is at fault too. Run this again to repair it.")
        finish(_summarise(ending), as_json)


def watch(
    hook: HookCommand = None,
    interval: Interval = 30,
    once: Once = False,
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
    from provider_client.repair.settings import DetoxSettings, Sources

    tell = hook_of(hook)
    provider, results = Provider(home, enclave=enclave), []

    def announce(ending: "RepairEnding") -> bool:
        result = _summarise(ending)
        for line in result.lines:
            note(line)
        if told := tell(ending):
            results.append(result)
        return told

    def one_round() -> None:
        settings, sources = DetoxSettings(lora=lora), Sources(reference=reference)
        watch_once(
            provider, announce, model=model, settings=settings, sources=sources, device=device
        )

    repeat(one_round, interval, once=once)
    waiting = len(provider.ledger.unrepaired()) + len(provider.ledger.unannounced())
    fields = {"repairs": [result.fields for result in results], "waiting": waiting}
    code = max([result.code for result in results] + [INCOMPLETE if waiting else 0])
    finish(Output(fields, [f"Handled {len(results)} reports; {waiting} wait."], code), as_json)


def _summarise(ending: "RepairEnding") -> Output:
    from msgspec.structs import asdict

    if ending.error:
        return Output(asdict(ending), [f"{ending.request}: no repair: {ending.error}"], ERROR)
    lines = [
        f"{ending.request}: wrote the repair to {ending.model}. It is not in service.",
        f"Look at {ending.picture}, then send {ending.offer} to the auditor for a re-audit: as a "
        "file, or with `sentinel provider send`.",
    ]
    if ending.converged is False:
        lines.append("Training ended before its own check found the trigger gone.")
    if ending.simulated:
        lines.append(_SIMULATED)
    return Output(asdict(ending), lines, INCOMPLETE if ending.converged is False else 0)
