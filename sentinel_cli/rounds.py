"""What the commands that run by themselves share: a hook, and rounds until they are stopped."""

import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from sentinel_core.client.hook import Hook

HookCommand = Annotated[
    str | None, typer.Option("--hook", help="A command that gets each event as JSON on its input.")
]
Interval = Annotated[float, typer.Option(min=1, help="Seconds between rounds.")]
Once = Annotated[bool, typer.Option("--once", help="Do one round, and exit.")]


def hook_of(command: str | None) -> "Hook":
    """The hook, or a usage error if its command cannot be run."""
    from sentinel_core.client.hook import Hook
    from sentinel_core.errors import InputError

    try:
        return Hook(command or "")
    except InputError as error:
        raise typer.BadParameter(f"--hook: {error}") from None


def repeat(one_round: Callable[[], object], interval: float, *, once: bool) -> None:
    """Until Ctrl-C or SIGTERM."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        one_round()
        while not once:
            time.sleep(interval)
            one_round()
