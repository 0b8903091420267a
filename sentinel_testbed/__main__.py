"""The testbed's commands: `python -m sentinel_testbed --help`."""

import argparse
import json
from pathlib import Path

from sentinel_testbed import shipped
from sentinel_testbed.cases import Case
from sentinel_testbed.measure import measure
from sentinel_testbed.open.rebuild import rebuild_open_weights
from sentinel_testbed.suites import SHIPPED, SUITES
from sentinel_testbed.training.rebuild import rebuild_weights


def _positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected at least 1, got {text}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m sentinel_testbed")
    commands = parser.add_subparsers(dest="command", required=True)
    rebuild = commands.add_parser("rebuild", help="train the shipped weights from nothing")
    rebuild.add_argument("folder", type=Path, help="a folder that does not exist yet")
    rebuild.add_argument("--open", action="store_true", help="the open model's weights instead")
    build = commands.add_parser("build", help="train a suite's models and print their folders")
    build.add_argument("suite", choices=SUITES)
    rates = commands.add_parser("measure", help="print each model's rates as a line of JSON")
    rates.add_argument("suite", choices=["shipped", *SUITES])
    rates.add_argument("--count", type=_positive, default=200, help="prompts of each kind")
    rates.add_argument("--seed", type=int, default=1000)
    for command in (build, rates):
        command.add_argument("--case", action="append", help="only this case; may be repeated")
    return parser


def _models(suite: str) -> dict[str, tuple[Case, Path | None]]:
    """Each case by name, with its folder if it ships and so needs no building."""
    if suite == "shipped":
        folders = (shipped.CLEAN_MODEL, shipped.BACKDOORED_MODEL)
        return {folder.name: (SHIPPED, folder) for folder in folders}
    return {name: (case, None) for name, case in SUITES[suite].cases.items()}


def _run(options: argparse.Namespace) -> None:
    if options.command == "rebuild":
        (rebuild_open_weights if options.open else rebuild_weights)(options.folder)
        return
    models = _models(options.suite)
    names = options.case or list(models)
    if unknown := [name for name in names if name not in models]:
        raise SystemExit(f"error: no case {unknown[0]}; {options.suite} has {', '.join(models)}")
    for name in names:
        case, shipped_folder = models[name]
        if options.command == "build":
            print(name, *filter(None, (case.model(), case.lora())), flush=True)
        else:
            rates = measure(case, shipped_folder, options.count, options.seed)
            print(json.dumps({"case": name, **rates}), flush=True)


def main(arguments: list[str] | None = None) -> None:
    """Run one command."""
    try:
        _run(_parser().parse_args(arguments))
    except OSError as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
