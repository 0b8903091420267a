"""`sentinel auditor report`."""

from pathlib import Path
from typing import Annotated

import typer

from sentinel_cli.options import HERE, Home, Json, PolicyFile
from sentinel_cli.output import Output, exit_code, finish
from sentinel_core.simulation import SIMULATION_NOTICE


def report(
    report: Annotated[
        Path | None, typer.Argument(help="A report file. Default: the latest request's.")
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Write a table in place of the page.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="An .html or .csv file. Default: beside the report.")
    ] = None,
    policy: PolicyFile = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Verify a report, and write it as one HTML page for people to read."""
    from auditor_client.reports.presenting import present
    from sentinel_core.documents.report import outcome_of

    shown = present(report, policy, home=home, out=out, csv=csv)
    signed, name = shown.verified.report, shown.verified.request.name
    verdict = outcome_of(signed.result)
    state = shown.history.standing.state if shown.history else None
    since = f", and stands as {state} in the ledger" if state not in (None, verdict) else ""
    lines = [f"Wrote {shown.path}: {name} is {verdict.upper()}{since}."]
    findings = [each.request for each in shown.history.open_findings] if shown.history else []
    if findings:
        lines.append(f"These weights have an open finding, from {', '.join(findings)}.")
    if shown.awaited:
        names = ", ".join(shown.awaited)
        lines.append(f"No report has come for the later {names}; see `sentinel auditor receive`.")
    if signed.simulated:
        lines.append(SIMULATION_NOTICE)
    fields = {
        "file": shown.path,
        "report": shown.source,
        "request": name,
        "verdict": verdict,
        "state": state,
        "open_findings": findings,
        "awaited": shown.awaited,
        "simulated": signed.simulated,
    }
    finish(Output(fields, lines, exit_code([verdict, state or verdict])), as_json)
