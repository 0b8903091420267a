"""The evidence against one log, before any threshold."""

from dataclasses import dataclass

import numpy as np

from enclave.detectors.base import Floats, Parameters
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.views import (
    CURVE,
    curve_excess,
    evidence,
    is_unfamiliar,
    read_views,
    usable_evidence,
)
from sentinel_core.errors import InputError


@dataclass(frozen=True, repr=False)
class Assessment:
    """`by_step` has, for each pair of calls, the most evidence that it is anomalous."""

    by_step: Floats
    unfamiliar: bool

    @property
    def evidence(self) -> float:
        return float(self.by_step.max())

    def last_step_above(self, limit: float) -> int | None:
        steps = np.flatnonzero(self.by_step > limit)
        return int(steps[-1]) if len(steps) else None


def assess(layout: TileFeatures, parameters: Parameters, row: Floats) -> Assessment:
    if len(row) != parameters["row_size"][0]:
        raise InputError(
            "this log does not fit its baseline: one of them has no prompt embedding, or one of "
            "another size; use the encoder of the calibration"
        )
    parts = layout.split(row[None])
    readings = read_views(parameters, parts)
    curves = evidence(parameters, curve_excess(parameters, parts).T)[:, CURVE]
    # A wrong picture is wrong for as long as the detector watches.
    lasting = np.delete(usable_evidence(parameters, readings)[0], CURVE).max()
    by_step = np.maximum(curves.reshape(-1, layout.pairs).max(axis=0), lasting)
    return Assessment(by_step, bool(is_unfamiliar(parameters, readings)[0]))
