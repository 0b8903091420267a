"""The chance that a replay misses forged logs."""

import math

FORGED_SHARE = 0.1


def escape_chance(logs: int, drawn: int, *, caught: float) -> float:
    """With `FORGED_SHARE` of the logs forged, of which a drawn one is `caught` so often.

    Logs are drawn without replacement, so the number of forged ones among them is hypergeometric.
    """
    forged, draws = math.ceil(FORGED_SHARE * logs), math.comb(logs, drawn)
    return sum(
        math.comb(forged, hits)
        * math.comb(logs - forged, drawn - hits)
        / draws
        * (1 - caught) ** hits
        for hits in range(min(forged, drawn) + 1)
    )
