"""`sentinel provider plot`."""

from pathlib import Path
from typing import Annotated

import typer

from sentinel_cli.options import HERE, Home, Json
from sentinel_cli.output import Output, finish
from sentinel_core.simulation import SIMULATION_NOTICE


def plot(
    report: Annotated[
        Path | None, typer.Argument(help="A challenge or traffic report. Default: the latest.")
    ] = None,
    out: Annotated[
        Path | None, typer.Option(help="A .png, .svg or .pdf. Default: plots/REQUEST.png.")
    ] = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Draw your own logs of an audit against its baseline. Nothing is sent."""
    from provider_client import Provider
    from provider_client.plots.plot import plot_curves

    drawn = plot_curves(Provider(home), report, out=out)
    verified = drawn.verified
    name, samples = verified.request.name, len(verified.audit.samples)
    lines = [
        f"Wrote {drawn.path}, with {drawn.drawn} of the {samples} samples of {name}.",
        "Keep it to yourself: it shows what the audit keeps from the auditor.",
    ]
    if drawn.gone:
        lines.append(f"{drawn.gone} logs are left out, since the spool no longer holds them.")
    if verified.report.simulated:
        lines.append(SIMULATION_NOTICE)
    fields = {
        "plot": drawn.path,
        "request": name,
        "simulated": verified.report.simulated,
        "drawn": drawn.drawn,
        "gone": drawn.gone,
    }
    finish(Output(fields, lines), as_json)
