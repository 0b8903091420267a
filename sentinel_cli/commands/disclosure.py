"""`sentinel provider disclose` and `sentinel auditor disclosure`."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from sentinel_cli.options import HERE, Device, Home, Json, ModelLocation, PolicyFile
from sentinel_cli.output import Output, finish
from sentinel_core.simulation import SIMULATION_NOTICE

if TYPE_CHECKING:
    from sentinel_core.documents.disclosure import DisclosedSample
    from sentinel_core.verify.report import VerifiedReport


def disclose(
    report: Annotated[
        Path | None, typer.Argument(help="A `suspect` report. Default: the latest.")
    ] = None,
    sample: Annotated[
        list[int] | None,
        typer.Option(min=0, help="A sample's number. May be repeated. Default: up to 8 prompts."),
    ] = None,
    pictures: Annotated[
        bool, typer.Option(help="Add what the model at fault draws from each prompt.")
    ] = True,
    model: ModelLocation = None,
    device: Device = None,
    out: Annotated[Path | None, typer.Option(help="Default: in the home's `disclosures`.")] = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Write a signed file that shows the auditor a finding's prompts and their pictures."""
    import provider_client

    provider = provider_client.Provider(home)
    made = provider_client.disclose(
        provider, report, sample or (), pictures=pictures, model=model, device=device, out=out
    )
    closing = [
        "Nothing was sent. The file is not encrypted: whoever gets it can read these prompts.",
        f"To send it, encrypted to the auditor, run `sentinel provider send {made.path}`.",
    ]
    if made.others:
        closing.insert(0, f"It leaves out {made.others} more; choose samples with --sample.")
    opening = f"Wrote {made.path}, which discloses of {made.verified.request.name}:"
    result = _listed(made.path, made.verified, made.samples, opening, closing)
    result.fields["left_out"] = made.others
    finish(result, as_json)


def disclosure(
    file: Annotated[Path, typer.Argument(help="A provider's disclosure.")],
    report: Annotated[
        Path | None, typer.Option(help="The finding's report. Default: the ledger's.")
    ] = None,
    policy: PolicyFile = None,
    home: Home = HERE,
    as_json: Json = False,
) -> None:
    """Check a provider's disclosure against its report, and keep it for the report's page."""
    from auditor_client import accept_disclosure

    kept = accept_disclosure(file, home, report=report, policy=policy)
    closing = [f"Kept as {kept.path}. To see it, run `sentinel auditor report {kept.report}`."]
    if any(each.pictures for each in kept.samples.values()):
        closing.insert(0, "The pictures are the provider's word: nothing ties them to the model.")
    opening = f"These prompts open commitments of the finding in {kept.request}:"
    result = _listed(kept.path, kept.verified, kept.samples, opening, closing)
    result.fields["report"] = kept.report
    finish(result, as_json)


def _listed(
    path: Path,
    verified: "VerifiedReport",
    samples: Mapping[int, "DisclosedSample"],
    opening: str,
    closing: list[str],
) -> Output:
    """Every text in full, since this is what the provider reads before it sends the file."""
    from sentinel_core.logs.prompt import prompt_texts

    lines, listed = [opening], []
    for position, each in sorted(samples.items()):
        texts, inputs = prompt_texts(each.prompt), each.fingerprinted_inputs
        seed = "no known seed" if each.seed is None else f"seed {each.seed}"
        lines.append(f"  sample {position}, with {seed} and {len(each.pictures)} pictures")
        lines += [f"    {name}: {text}" for name, text in texts.items()]
        lines += [f"    {name}: (its fingerprint only)" for name in inputs]
        listed.append(
            {
                "sample": position,
                "commitment": each.commitment,
                "texts": texts,
                "fingerprinted_inputs": inputs,
                "seed": each.seed,
                "pictures": len(each.pictures),
            }
        )
    simulated = verified.report.simulated
    fields = {
        "disclosure": path,
        "request": verified.request.name,
        "samples": listed,
        "simulated": simulated,
    }
    return Output(fields, [*lines, *closing, *([SIMULATION_NOTICE] if simulated else [])])
