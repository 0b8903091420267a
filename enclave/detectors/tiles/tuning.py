"""The constants of the detector `tiles`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """Chosen on the development suites.

    Stored baselines rely on those of the features, on `max_condition` and on the order of runs.
    """

    # Features: the steps after the first are averaged in this many stages.
    stages: int = 3
    # Keeps rounding errors out of the contrast of a flat or one-pixel tile.
    contrast_floor: float = 1e-3

    # Mismatch: how many directions of the first estimate the regression tries to predict.
    components: int = 32
    # A longer embedding is shortened to this.
    max_condition: int = 512
    # The ridge's strengths to choose from, and the one that measures a prompt's novelty.
    penalties: tuple[float, ...] = (0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0)
    novelty_penalty: float = 0.1
    # A direction counts only if the prompt leaves less than this share of its variance.
    max_unexplained: float = 0.5
    # How fast a prediction's variance grows with novelty. A trigger is novel too, so not fully.
    novelty_weight: float = 0.5
    # Added to that variance, so that one honest word which is misread cannot make a long tail.
    variance_floor: float = 0.1
    # A prompt is unfamiliar at this multiple of this quantile of the calibration's novelty.
    unfamiliar_ratio: float = 3.0
    unfamiliar_quantile: float = 0.9

    # Evidence: a view's tail goes through these quantiles of its held-out readings.
    tail_quantiles: tuple[float, float] = (0.7, 0.96)
    least_threshold: float = 0.1
    # A baseline is refused if its threshold is this many times what its rate should give.
    max_threshold_inflation: float = 2.5
    # A threshold that rests on fewer false alarms than this may be twice as high again.
    few_alarms: int = 3

    # Outliers: they are sought with a fit on this share of the samples, the least extreme.
    core_share: float = 0.8
    outlier_folds: int = 4
    # On traffic, the core is chosen again this many times, at this share.
    traffic_rounds: int = 3
    refined_share: float = 0.88
    # Lower quantiles than `tail_quantiles`, which outliers would reach.
    outlier_quantiles: tuple[float, float] = (0.5, 0.85)
    outlier_evidence: float = 8.0

    # Drift: this share of the calibration's scores is typical.
    typical_share: float = 0.75
    # So many triggered prompts are not yet drift.
    max_triggered_share: float = 1 / 3
    drift_deviations: float = 3.5

    # Confirmation: the fresh seeds of each prompt, and the edits that get more than the first.
    seeds: int = 3
    finalists: int = 3
    # The calibration's tail says little about prompts unlike its own. Their evidence must be this
    # many times as high, and what their edits leave of it counts this many times.
    caution: float = 2.0


TUNING = Tuning()
