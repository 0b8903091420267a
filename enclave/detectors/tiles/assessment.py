"""The evidence against one log, and the bars that it is held against."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

import numpy as np

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.threshold import TAIL_SHARE, Tail
from enclave.detectors.tiles.evidence import Readings, evidence, read_views, without_prompt
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.mismatch import novelties
from enclave.detectors.tiles.tuning import TUNING
from enclave.detectors.tiles.views import SILENT, VIEWS, View
from sentinel_core.errors import InputError

# Baselines of revision 1 lack this parameter.
TAIL = "evidence_tails"

Bars = Mapping[View, float]


@dataclass(frozen=True, repr=False)
class Assessment:
    """One log's evidence, by each view that was used and by pair of calls.

    Evidence above `threshold` is a flag. A prompt is `unfamiliar` if its embedding lies far from
    all those of the calibration.
    """

    by_view: dict[View, float]
    by_step: Floats
    threshold: float
    unfamiliar: bool

    @property
    def evidence(self) -> float:
        return float(self.by_step.max())

    def last_step_above(self, limit: float) -> int | None:
        steps = np.flatnonzero(self.by_step > limit)
        return int(steps[-1]) if len(steps) else None

    def over(self, bars: Bars) -> float:
        """The evidence as a multiple of its view's bar, in the view where that is highest."""
        return max(each / bars[view] for view, each in self.by_view.items())

    def is_beyond(self, bars: Bars) -> bool:
        """Whether it passes a bar by itself, with no edit to help."""
        return self.over(bars) > (TUNING.caution if self.unfamiliar else 1)


def assess(layout: TileFeatures, parameters: Parameters, row: Floats) -> Assessment:
    """Raises InputError if the row is not of the calibration's kind."""
    if len(row) != parameters["row_size"][0]:
        raise InputError(
            "this log does not fit its baseline: one of them has no prompt embedding, or one of "
            "another size; use the encoder of the calibration"
        )
    parts = layout.split(row[None])
    unfamiliar = bool(novelties(parameters, parts)[0] > parameters["novelty_limit"][0])
    # The thresholds of revision 1 were set with unfamiliar prompts counted as unknown.
    blind = not parts.has_text[0] or (unfamiliar and TAIL not in parameters)
    readings = read_views(parameters, parts)
    found = evidence(parameters, without_prompt(readings) if blind else readings)
    threshold, blind_threshold = parameters["thresholds"]
    return Assessment(
        by_view={view: float(each.max()) for view, each in found.items()},
        # A wrong picture is wrong for as long as the detector watches.
        by_step=reduce(np.maximum, found.values())[0],
        threshold=float(blind_threshold if blind else threshold),
        unfamiliar=unfamiliar,
    )


def fit_tails(held_out: Readings) -> Parameters:
    """Each view's tail, from its evidence on clean logs. One view's freak raises no other's bar."""
    heard = {view: held_out[view][held_out[view] != SILENT] for view in VIEWS}
    tails = (
        Tail.fit(each, view.tail_share) if len(each) > 1 else _nominal_tail(1.0, 2)
        for view, each in heard.items()
    )
    return {TAIL: np.stack([each.to_array() for each in tails])}


def bars(parameters: Parameters, false_alarm_rate: float, prompts: int, chance: float) -> Bars:
    """The evidence that none of so many clean logs has in any view, but for this chance.

    Revision 1 kept no tails. Evidence is scaled to fall off as exp(-x), so that is the tail then,
    or a longer one if the threshold, which was measured, shows it.
    """
    if TAIL in parameters:
        tails = list(map(Tail.from_array, parameters[TAIL]))
    else:
        scale = max(1.0, float(parameters["thresholds"].max()) / -math.log(false_alarm_rate))
        tails = [_nominal_tail(scale, int(parameters["calibration_size"][0]))] * len(VIEWS)
    # A view whose readings hardly vary is still taken to have the tail that its scale gives it.
    least = math.log(prompts / chance)
    return {
        view: max(tail.bar(prompts, chance / len(VIEWS)), least + math.log(view.share))
        for view, tail in zip(VIEWS, tails, strict=True)
    }


def _nominal_tail(scale: float, samples: int) -> Tail:
    return Tail(-scale * math.log(TAIL_SHARE), scale, math.ceil(TAIL_SHARE * samples), samples)
