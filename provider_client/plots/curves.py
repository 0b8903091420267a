"""An audit's logs measured again on the provider's machine, beside the baseline that judged them.

These are the statistics that the enclave keeps from the auditor.
"""

from dataclasses import dataclass
from typing import assert_never

import numpy as np

from enclave.audit.scorer import Scorer
from enclave.detectors.base import Floats, Parameters
from enclave.detectors.parent.departure import departures
from enclave.detectors.parent.layout import EARLY, LATE, NEGATIVE, Layout
from enclave.detectors.tiles.assessment import assess
from enclave.detectors.tiles.evidence import scales
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.views import CURVE, SILENT, VIEWS


@dataclass(frozen=True, kw_only=True, repr=False)
class Curves:
    """One profile's logs. Squared differences are by log, curve and pair of calls.

    The first curve compares predictions. Under `tiles` a flow model has a second, of latents, and
    `parent` has none. `views` has, by name, each log's reading as a multiple of its threshold. It
    is not finite where the view was off.
    """

    profile: str
    detector: str
    timesteps: tuple[float, ...]
    marks: list[str]
    differences: Floats
    typical: Floats
    limit: Floats
    views: dict[str, Floats]


def curves_of(scorer: Scorer, features: Floats, marks: list[str]) -> Curves:
    """What the detector saw. `features` and `marks` have one row per log."""
    parameters, name = scorer.baseline.parameters, scorer.target.detector.name
    profile = scorer.target.profile.head(scorer.detector.extent.calls)
    match name:
        case "parent":
            differences = typical = limit = np.empty(0)
            views = _parent_views(Layout(profile), parameters, features)
        case "tiles":
            layout = TileFeatures(profile)
            differences = np.exp(layout.split(features).curves)
            typical, scale = np.exp(parameters["curve_mean"]), scales(parameters)[CURVE]
            excess = scale.origin + parameters["thresholds"][0] * scale.unit
            limit = typical * np.exp(excess * parameters["curve_deviation"])
            views = _tiles_views(layout, parameters, features)
        case "tnc":
            differences, typical, views = features, parameters["mean"], {}
            limit = typical + parameters["margin"]
        case _:
            assert_never(name)
    pairs = profile.calls - 1
    shape = (len(typical) // pairs, pairs)
    return Curves(
        profile=str(scorer.target.profile),
        detector=name,
        timesteps=profile.timestep[:pairs],
        marks=marks,
        differences=differences.reshape(len(features), *shape),
        typical=typical.reshape(shape),
        limit=limit.reshape(shape),
        views=views,
    )


def _tiles_views(
    layout: TileFeatures, parameters: Parameters, features: Floats
) -> dict[str, Floats]:
    assessed = [assess(layout, parameters, row) for row in features]
    return {
        view.name: np.array([each.by_view.get(view, SILENT) / each.threshold for each in assessed])
        for view in VIEWS
    }


def _parent_views(layout: Layout, parameters: Parameters, features: Floats) -> dict[str, Floats]:
    views = layout.views(features)
    scores = departures(parameters, views) / parameters["threshold"][0]
    return {
        "early step": scores[:, EARLY],
        "late step": scores[:, LATE],
        "negative prompt": np.where(views.has_negative, scores[:, NEGATIVE], SILENT),
    }
