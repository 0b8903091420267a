"""How every command reports: text or one JSON object on stdout, all else on stderr."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn

import typer

from sentinel_core.client.text import visible

ERROR, USAGE, SUSPECT, INCOMPLETE, NOT_VERIFIABLE = 1, 2, 3, 4, 5
_EXIT_CODES = {
    "suspect": SUSPECT,
    "incomplete": INCOMPLETE,
    "overdue": INCOMPLETE,
    "declined": INCOMPLETE,
    "conflict": NOT_VERIFIABLE,
    "disproved": SUSPECT,
}
_BY_URGENCY = (SUSPECT, NOT_VERIFIABLE, INCOMPLETE)


@dataclass(frozen=True)
class Output:
    fields: dict[str, Any]
    lines: list[str]
    code: int = 0


def show(result: Output, as_json: bool) -> None:
    if as_json:
        print(json.dumps(result.fields, default=_json_value), flush=True)
    else:
        print("\n".join(map(visible, result.lines)), flush=True)


def finish(result: Output, as_json: bool) -> NoReturn:
    show(result, as_json)
    raise typer.Exit(result.code)


def exit_code(states: Iterable[str]) -> int:
    codes = {_EXIT_CODES.get(state) for state in states}
    return next((code for code in _BY_URGENCY if code in codes), 0)


def note(line: str) -> None:
    print(visible(line), file=sys.stderr, flush=True)


@contextmanager
def progress_bars() -> Iterator[Callable[[str, int, int], None]]:
    """One bar per stage, from the moment that it first reports."""
    from rich import progress
    from rich.console import Console

    columns = (*progress.Progress.get_default_columns(), progress.MofNCompleteColumn())
    bars = progress.Progress(*columns, console=Console(stderr=True), redirect_stdout=False)
    tasks = {}

    def update(stage: str, done: int, total: int) -> None:
        if stage not in tasks:
            bars.start()
            tasks[stage] = bars.add_task(stage)
        bars.update(tasks[stage], completed=done, total=total)

    try:
        yield update
    finally:
        if tasks:
            bars.stop()


def _json_value(value: object) -> str:
    return value.isoformat() if isinstance(value, datetime) else str(value)
