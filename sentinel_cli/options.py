"""Options that several commands share."""

from pathlib import Path
from typing import Annotated, Any, Literal

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Home = Annotated[
    Path, typer.Option(envvar="SENTINEL_HOME", help="The folder with your key and policy.")
]
EnclaveAddress = Annotated[
    str | None, typer.Option("--enclave", help="HOST:PORT, in place of the policy's.")
]
PolicyFile = Annotated[Path | None, typer.Option(help="Default: auditor-policy.toml.")]
ModelLocation = Annotated[
    str | None, typer.Option(help="Where the model is now. Default: where `describe` found it.")
]
Device = Annotated[
    str | None,
    typer.Option(help="The device to run on, such as cuda:1. Default: a GPU if there is one."),
]
Detector = Annotated[
    Literal["parent", "tiles", "tnc"] | None,
    typer.Option(help="Default: parent if one is offered, or else tiles. The paper's is tnc."),
]
FalseAlarmRate = Annotated[
    float | None, typer.Option(help="The share of clean samples to flag. Default: 0.01.")
]
Short = Annotated[bool, typer.Option("--short", help="Look at the first few steps only.")]
ScanReference = Annotated[
    Path | None, typer.Option(help="Statistics of benign models. Default: the shipped ones.")
]
HERE = Path()


def given_only(**options: object) -> dict[str, Any]:
    """Leaves the defaults to the Python interface."""
    return {name: value for name, value in options.items() if value is not None}


def group(description: str) -> typer.Typer:
    # Tracebacks with local variables would print keys and prompts.
    return typer.Typer(
        help=description,
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
