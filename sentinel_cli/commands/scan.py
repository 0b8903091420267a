"""`sentinel provider scan`."""

import secrets
from pathlib import Path
from typing import Annotated, Literal

import typer

from sentinel_cli.options import HERE, Device, Home, Json, ScanReference, given_only
from sentinel_cli.output import Output, exit_code, finish, progress_bars

_PROMPTS_UNCHECKED = (
    "This model takes prompts, and a scan does not check them. Most backdoors in such a model have "
    "their trigger in the prompt, so have it audited too. Only its starting noise was checked:"
)


def scan(
    model: Annotated[
        str | None, typer.Argument(help="A hub name or a folder. With --request: as described.")
    ] = None,
    request: Annotated[
        Path | None, typer.Option(help="Scan with the settings of this `inspect` request.")
    ] = None,
    method: Annotated[
        Literal["default", "paper"] | None,
        typer.Option(help="`paper` is TERD as published, and takes about 200 times as long."),
    ] = None,
    rule: Annotated[
        Literal["three-sigma", "classifier"] | None, typer.Option(help="Default: three-sigma.")
    ] = None,
    reference: ScanReference = None,
    seed: Annotated[int | None, typer.Option(min=0, max=2**32 - 1, help="Default: 0.")] = None,
    dtype: Annotated[
        Literal["float32", "float16", "bfloat16"] | None,
        typer.Option(help="To scan in. Default: float32."),
    ] = None,
    picture: Annotated[
        Path | None, typer.Option(help="Where to save a trigger's picture. Default: in triggers/.")
    ] = None,
    device: Device = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Search your model for a trigger in its starting noise. Nothing is sent."""
    from provider_client import Provider
    from provider_client.scan import scan_as_requested, scan_model
    from sentinel_core.client.scan_references import scan_settings
    from sentinel_core.client.wording import SCAN_MEANINGS
    from sentinel_core.errors import InputError

    settings = given_only(method=method, rule=rule, reference=reference)
    options = given_only(seed=seed, dtype=dtype)
    if request and (settings or options):
        option = next(iter(settings | options))
        raise typer.BadParameter(f"--{option} cannot be given with --request, which fixes it")
    if not (request or model):
        raise typer.BadParameter("name a model, or give --request")
    if picture and picture.exists():
        raise InputError(f"{picture} exists; choose another name for the picture")
    picture = picture or home / "triggers" / f"scan-{secrets.token_hex(4)}.png"
    with progress_bars() as progress:
        if request:
            done = scan_as_requested(
                Provider(home), request, model, device=device, picture=picture, progress=progress
            )
        else:
            done = scan_model(
                model,
                scan_settings(**settings),
                provider=Provider(home) if (home / "provider.key").exists() else None,
                device=device,
                picture=picture,
                progress=progress,
                **options,
            )
    verdict, basis = done.verdict, done.result.basis
    lines = [f"{verdict.upper()}: model {done.model_digest[:16]}", SCAN_MEANINGS[basis]]
    if done.prompts_unchecked:
        lines.insert(1, _PROMPTS_UNCHECKED)
    if done.picture:
        lines.append(f"The trigger's picture is {done.picture}. Keep it private.")
    if done.guarded:
        lines.append(
            "`provider_client.guard` now rejects this trigger for this model, in any precision."
        )
    fields = {
        "verdict": verdict,
        "reason": "prompts_unchecked" if done.prompts_unchecked else None,
        "noise_verdict": done.result.verdict,
        "basis": basis,
        "model_digest": done.model_digest,
        "picture": done.picture,
        "guarded": done.guarded,
    }
    finish(Output(fields, lines, exit_code([verdict])), as_json)
