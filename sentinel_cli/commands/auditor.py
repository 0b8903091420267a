"""`sentinel auditor`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from sentinel_cli.commands import report, request
from sentinel_cli.options import (
    HERE,
    EnclaveAddress,
    Home,
    Json,
    PolicyFile,
    group,
)
from sentinel_cli.output import Output, exit_code, finish
from sentinel_core.simulation import SIMULATION_NOTICE

app = group("Ask for audits, and check what comes back.")
app.add_typer(request.app, name="request")


@app.command()
def receive(
    files: Annotated[
        list[Path] | None, typer.Argument(help="Report files, in place of the appliance.")
    ] = None,
    enclave: EnclaveAddress = None,
    inspection_enclave: Annotated[
        str | None, typer.Option(help="HOST:PORT, in place of the policy's.")
    ] = None,
    set_aside: Annotated[
        bool, typer.Option("--set-aside", help="Take parcels that do not verify off the appliance.")
    ] = False,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Collect your reports from the appliance, verify them and enter them in the ledger."""
    from auditor_client import Auditor
    from sentinel_cli.summary import summarise

    auditor = Auditor(home, enclave=enclave, inspection_enclave=inspection_enclave)
    received = auditor.receive(*(files or ()), set_aside=set_aside)
    results = [summarise(verified, path) for path, verified in received.reports.items()]
    names = {verified.request.name for verified in received.reports.values()}
    standings = [each for each in auditor.status() if each.request in names]
    conflicts = [each.request for each in standings if each.state == "conflict"]
    lines = [line for result in results for line in result.lines]
    lines += [f"CONFLICT: {name} has reports that differ" for name in conflicts]
    lines += [f"NOT VERIFIABLE, and left on the appliance: {why}" for why in received.rejected]
    if received.rejected:
        lines.append("If those can never verify, run this again with --set-aside.")
    lines += [f"NOT ASKED, so reports may still wait there: {why}" for why in received.unreachable]
    fields = {
        "simulated": auditor.policy.simulated is not None,
        "reports": [result.fields for result in results],
        "conflicts": conflicts,
        "rejected": received.rejected,
        "unreachable": received.unreachable,
    }
    states = [each.state for each in standings]
    if received.rejected:
        states.append("conflict")
    if received.unreachable:
        states.append("incomplete")
    finish(Output(fields, lines or ["No report is waiting."], exit_code(states)), as_json)


@app.command()
def verify(
    report: Annotated[Path, typer.Argument(help="A report file.")],
    policy: PolicyFile = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Check a report against a policy. Needs no key and no network."""
    # Not through auditor_client, whose ledger and transport would add a fifth to the time.
    from sentinel_cli.summary import summarise
    from sentinel_core.documents.bundle import Bundle
    from sentinel_core.verify.policy import Policy, policy_path
    from sentinel_core.verify.report import verify_bundle

    rules = Policy.load(policy or policy_path(home, "auditor"))
    verified = verify_bundle(Bundle.load(report), rules)
    finish(summarise(verified, report), as_json)


@app.command()
def status(home: Home = HERE, as_json: Json = False) -> None:
    """List every request with where it stands."""
    from auditor_client import Auditor

    auditor = Auditor(home)
    standings, names = auditor.status(), auditor.policy.names("provider")
    lines = []
    for each in standings:
        detail = ", ".join(map(str, each.reports)) or f"due {each.deadline:%Y-%m-%d %H:%M %Z}"
        if each.closed_by:
            detail = f"by {each.closed_by}"
        state = each.state + (" (simulated)" if each.simulated else "")
        provider = names.get(each.provider, each.provider[:16])
        lines.append(f"{each.request:19} {state:23} {provider}  {each.model_digest[:8]}  {detail}")
    simulated = any(each.simulated for each in standings)
    if simulated:
        lines.append(SIMULATION_NOTICE)
    fields = {"simulated": simulated, "requests": [asdict(each) for each in standings]}
    code = exit_code(each.state for each in standings)
    finish(Output(fields, lines or ["No request has been made."], code), as_json)


app.command()(report.report)
