"""The chance that a replay misses forged logs."""

import math


def escape_chance(logs: int, drawn: int, *, forged: int, caught: float = 1) -> float:
    """The chance that no forged log is caught, if a drawn one is `caught` so often.

    Logs are drawn without replacement, so the number of forged ones among them is hypergeometric.
    """
    draws = math.comb(logs, drawn)
    return sum(
        math.comb(forged, hits)
        * math.comb(logs - forged, drawn - hits)
        / draws
        * (1 - caught) ** hits
        for hits in range(min(forged, drawn) + 1)
    )
