"""How long work tells its caller where it stands."""

from collections.abc import Callable

# Is told the stage, how much of it is done, and how much there is.
Progress = Callable[[str, int, int], None]


def silently(stage: str, done: int, total: int) -> None:
    """The default, for callers who do not watch."""
