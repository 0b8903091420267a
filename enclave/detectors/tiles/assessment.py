"""The evidence against one log, and the bars that it is held against."""

import math
from dataclasses import dataclass
from functools import reduce

import numpy as np

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.threshold import TAIL_SHARE, Tail
from enclave.detectors.tiles.evidence import evidence, read_views, without_prompt
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.mismatch import novelties
from enclave.detectors.tiles.tuning import TUNING
from enclave.detectors.tiles.views import View
from sentinel_core.errors import InputError

# Baselines of revision 1 lack this parameter.
TAIL = "evidence_tail"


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

    def is_beyond(self, bar: float) -> bool:
        """Whether it passes a bar from the calibration's tail by itself, with no edit to help."""
        return self.evidence > (TUNING.caution * bar if self.unfamiliar else bar)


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


def evidence_tail(parameters: Parameters, false_alarm_rate: float) -> Tail:
    """The tail of a clean log's evidence.

    Revision 1 kept none. Evidence is scaled to fall off as exp(-x), so that is the tail then, or a
    longer one if the threshold, which was measured, shows it.
    """
    if TAIL in parameters:
        return Tail.from_array(parameters[TAIL])
    scale = max(1.0, float(parameters["thresholds"].max()) / -math.log(false_alarm_rate))
    samples = int(parameters["calibration_size"][0])
    return Tail(-scale * math.log(TAIL_SHARE), scale, math.ceil(TAIL_SHARE * samples), samples)
