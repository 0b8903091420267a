"""`sentinel auditor`."""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from sentinel_cli.commands import disclosure, report, request
from sentinel_cli.options import (
    HERE,
    EnclaveAddress,
    Home,
    Json,
    PolicyFile,
    given_only,
    group,
)
from sentinel_cli.output import ERROR, Output, exit_code, finish, note
from sentinel_cli.rounds import HookCommand, Interval, Once, hook_of, repeat
from sentinel_core.simulation import SIMULATION_NOTICE

if TYPE_CHECKING:
    from auditor_client import Standing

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
    if not files:
        auditor.correspondence.exchange(quietly=True)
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
def status(
    provider: request.ProviderName = None,
    state: Annotated[list[str] | None, typer.Option(help="Only these, such as suspect.")] = None,
    kind: Annotated[list[str] | None, typer.Option(help="Only these, such as traffic.")] = None,
    attention: Annotated[
        bool, typer.Option("--attention", help="Only what needs attention.")
    ] = False,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """List every request with where it stands, and first those that need attention."""
    from auditor_client import Auditor
    from auditor_client.standing import State
    from sentinel_core.documents.kinds import RequestKind

    for given, known in ((state, get_args(State)), (kind, get_args(RequestKind))):
        if unknown := set(given or ()) - set(known):
            raise typer.BadParameter(f"{min(unknown)} is none of {', '.join(known)}")
    auditor = Auditor(home)
    key = auditor.correspondence.provider_key(provider) if provider else None
    standings = [
        each
        for each in auditor.status()
        if key in (None, each.provider)
        and (not state or each.state in state)
        and (not kind or each.kind in kind)
        and (not attention or each.needs_attention)
    ]
    names = auditor.policy.names("provider")
    urgent_first = sorted(standings, key=lambda each: not each.needs_attention)
    lines = [_row(each, names) for each in urgent_first]
    simulated = any(each.simulated for each in standings)
    if simulated:
        lines.append(SIMULATION_NOTICE)
    fields = {"simulated": simulated, "requests": [_fields(each, names) for each in standings]}
    code = exit_code(each.state for each in standings if each.needs_attention)
    finish(Output(fields, lines or ["There is no such request."], code), as_json)


@app.command()
def withdraw(
    name: Annotated[str, typer.Argument(help="The request, as `status` names it.")],
    why: Annotated[str, typer.Option(help="For the provider, and for your ledger.")] = "",
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Take back a request, or settle one that ended undecided. A finding cannot be withdrawn."""
    from auditor_client import Auditor

    path = Auditor(home).correspondence.withdraw(name, why)
    line = f"Withdrew {name}. A provider that does not use the relay needs the file {path}."
    finish(Output({"notice": path}, [line]), as_json)


@app.command()
def watch(
    hook: HookCommand = None,
    prompts: Annotated[
        Path | None, typer.Option(help="Prompts for a provider's first calibration.")
    ] = None,
    samples: Annotated[int | None, typer.Option(help="Of that calibration. Default: 500.")] = None,
    parent: Annotated[
        list[str] | None, typer.Option(help="The digest of a parent that you trust. May repeat.")
    ] = None,
    interval: Interval = 60,
    once: Once = False,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Issue what is due, collect reports, and tell the hook of what needs a person."""
    from auditor_client import Auditor, watch_once

    tell, parents = hook_of(hook), [each.strip().lower() for each in parent or ()]
    if any(not re.fullmatch("[0-9a-f]{64}", each) for each in parents):
        raise typer.BadParameter("--parent takes a digest, as `sentinel digest` prints it")
    issued: list[str] = []
    announced: list[str] = []
    problems: list[str] = []

    def one_round() -> None:
        # Anew each round, since the policy may have changed.
        auditor = Auditor(home)
        names = auditor.policy.names("provider")

        def announce(standing: "Standing") -> bool:
            note(_row(standing, names))
            return tell(_fields(standing, names))

        done = watch_once(
            auditor, announce, prompts=prompts, parents=parents, **given_only(samples=samples)
        )
        for each in done.issued:
            note(f"asked {names[each.request.provider]} for {each.request.name}")
        for problem in set(done.problems) - set(problems):
            note(f"warning: {problem}")
        issued.extend(each.request.name for each in done.issued)
        announced.extend(each.request for each in done.announced)
        problems[:] = done.problems

    repeat(one_round, interval, once=once)
    fields = {"issued": issued, "announced": announced, "problems": problems}
    line = f"Issued {len(issued)} requests, and announced {len(announced)}."
    # Being stopped is no failure, so only a single round reports how things stand.
    urgent = [each.state for each in Auditor(home).status() if each.needs_attention]
    code = (exit_code(urgent) or (ERROR if problems else 0)) if once else 0
    finish(Output(fields, [line], code), as_json)


def _row(standing: "Standing", names: dict[str, str]) -> str:
    detail = ", ".join(map(str, standing.reports)) or f"due {standing.deadline:%Y-%m-%d %H:%M %Z}"
    if standing.closed_by:
        detail = f"by {standing.closed_by}"
    notes = [name for name in ("settled", "simulated") if getattr(standing, name)]
    state = f"{standing.state} ({', '.join(notes)})" if notes else standing.state
    provider = names.get(standing.provider, standing.provider[:16])
    model = f"{standing.model_name} {standing.model_digest[:8]}".strip()
    return f"{standing.request:19} {state:23} {provider}  {model}  {standing.why or detail}"


def _fields(standing: "Standing", names: dict[str, str]) -> dict[str, Any]:
    return vars(standing) | {
        "reports": list(map(str, standing.reports)),
        "provider_name": names.get(standing.provider),
        "needs_attention": standing.needs_attention,
    }


app.command()(report.report)
app.command()(disclosure.disclosure)
