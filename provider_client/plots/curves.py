"""An audit's logs measured again on the provider's machine, beside the baseline that judged them.

These are the statistics that the enclave keeps from the auditor.
"""

from dataclasses import dataclass

import numpy as np

from enclave.audit.scorer import Scorer
from enclave.detectors.base import Floats
from enclave.detectors.tiles.features import TileFeatures
from enclave.detectors.tiles.views import CURVE, is_unfamiliar, read_views, usable_evidence


@dataclass(frozen=True, kw_only=True, repr=False)
class Curves:
    """One profile's logs. Squared differences are by curve and pair of calls, after the log.

    The first curve compares predictions. Under `tiles` a flow model has a second, of latents.
    `views` is for `tiles`: each log's evidence in each view, as a multiple of its threshold.
    """

    profile: str
    detector: str
    timesteps: tuple[float, ...]
    marks: list[str]
    differences: Floats
    typical: Floats
    limit: Floats
    views: Floats | None = None


def curves_of(scorer: Scorer, features: Floats, marks: list[str]) -> Curves:
    """`features` and `marks` have one row per log."""
    parameters, name = scorer.baseline.parameters, scorer.target.detector.name
    profile = scorer.target.profile.head(scorer.detector.extent.calls)
    views = None
    if name == "tnc":
        differences, typical = features, parameters["mean"]
        limit = typical + parameters["margin"]
    else:
        parts, thresholds = TileFeatures(profile).split(features), parameters["thresholds"]
        readings = read_views(parameters, parts)
        own = thresholds[is_unfamiliar(parameters, readings).astype(int)]
        views = usable_evidence(parameters, readings) / own[:, None]
        excess = parameters["tail_origin"][CURVE] + thresholds[0] * parameters["tail_scale"][CURVE]
        differences, typical = np.exp(parts.curves), np.exp(parameters["curve_mean"])
        limit = typical * np.exp(excess * parameters["curve_deviation"])
    pairs = profile.calls - 1
    return Curves(
        profile=str(scorer.target.profile),
        detector=name,
        timesteps=profile.timestep[:pairs],
        marks=marks,
        differences=differences.reshape(len(features), -1, pairs),
        typical=typical.reshape(-1, pairs),
        limit=limit.reshape(-1, pairs),
        views=views,
    )
