"""`sentinel auditor report`."""

from collections import Counter
from dataclasses import asdict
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
    everybody: Annotated[
        bool, typer.Option("--all", help="Write one page for all providers, from the ledger.")
    ] = False,
    csv: Annotated[bool, typer.Option("--csv", help="Write a table in place of the page.")] = False,
    out: Annotated[
        Path | None, typer.Option(help="An .html or .csv file. Default: beside the report.")
    ] = None,
    policy: PolicyFile = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Verify a report, and write it as one HTML page for people to read."""
    if everybody:
        if report or csv:
            raise typer.BadParameter("--all takes no report and no --csv; its data is in --json")
        finish(_overview(policy, home, out), as_json)

    from auditor_client.reports.presenting import present
    from sentinel_core.documents.report import outcome_of

    shown = present(report, policy, home=home, out=out, csv=csv)
    signed, name = shown.verified.report, shown.verified.request.name
    verdict = outcome_of(signed.result)
    state = shown.history.standing.state if shown.history else None
    since = f", and stands as {state} in the ledger" if state not in (None, verdict) else ""
    lines = [f"Wrote {shown.path}: {name} is {verdict.upper()}{since}."]
    if findings := shown.known.open_findings:
        more = f" and {len(findings) - 1} more" if len(findings) > 1 else ""
        lines.append(f"These weights have an open finding, from {findings[0]}{more}.")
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
        "disclosed": list(shown.known.disclosed),
        "awaited": shown.awaited,
        "simulated": signed.simulated,
    }
    finish(Output(fields, lines, exit_code([verdict, state or verdict])), as_json)


def _overview(policy: Path | None, home: Path, out: Path | None) -> Output:
    from auditor_client.reports.presenting import present_all

    shown = present_all(policy, home=home, out=out)
    overview, lines = shown.overview, [f"Wrote {shown.path}."]
    for provider in overview.providers:
        states = Counter(each.state for each in provider.attention)
        counts = ", ".join(f"{count} {state}" for state, count in states.items())
        line = f"{provider.name}: {provider.standing.upper()}"
        lines.append(f"{line} (requests: {counts})" if counts else line)
        lines += [
            f"  open for {each.age_days} day(s): the finding of {each.requests[0]}, about the "
            f"model {each.model_digest[:16]} {each.model_name}".rstrip()
            for each in overview.open_findings
            if each.provider == provider.key
        ]
    if overview.simulated:
        lines.append(SIMULATION_NOTICE)
    code = exit_code(each.state for provider in overview.providers for each in provider.attention)
    return Output({"file": shown.path, **asdict(overview)}, lines, code)
