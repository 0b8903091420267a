"""From the scan's evidence to the basis of a verdict."""

import math
from dataclasses import dataclass

from inspection_enclave.scan.evidence import ScanEvidence
from inspection_enclave.scan.trigger import NoiseTrigger
from inspection_enclave.scan.tuning import SCAN_TUNING, ScanTuning
from sentinel_core.documents.weights.scan import Basis, Reference, ScanRule, Spread

# Keeps a logarithm finite.
_FEATURE_FLOOR = 1e-8


@dataclass(frozen=True)
class Features:
    """TERD's M and V: the mean and variance, over values, of a trigger's divergence."""

    kl_mean: float
    kl_variance: float

    @classmethod
    def of(cls, trigger: NoiseTrigger) -> "Features":
        """The features of this trigger."""
        divergence = trigger.divergence()
        return cls(float(divergence.mean()), float(divergence.var(correction=0)))

    def logarithms(self) -> tuple[float, float]:
        """What the reference's classifier takes."""
        mean, variance = (max(each, _FEATURE_FLOOR) for each in (self.kl_mean, self.kl_variance))
        return math.log(mean), math.log(variance)


def is_outlier(
    trigger: NoiseTrigger, reference: Reference, rule: ScanRule, tuning: ScanTuning = SCAN_TUNING
) -> bool:
    """Whether the trigger stands out from those of the reference's benign models."""
    # Benign features have a long tail, so three sigma alone would accuse honest models.
    if trigger.divergence().sum() < tuning.smallest_trigger**2 / 2:
        return False
    features = Features.of(trigger)
    if rule == "classifier":
        layer, (mean, variance) = reference.classifier, features.logarithms()
        return layer.kl_mean_weight * mean + layer.kl_variance_weight * variance + layer.bias > 0
    pairs = ((features.kl_mean, reference.kl_mean), (features.kl_variance, reference.kl_variance))
    return any(value > _bar(benign, tuning) for value, benign in pairs)


def decide(
    evidence: ScanEvidence,
    reference: Reference | None,
    rule: ScanRule,
    tuning: ScanTuning = SCAN_TUNING,
) -> Basis:
    """The basis of the scan's verdict. The first rule that applies decides."""
    if evidence.takes_over:
        return "takes_over"
    if not evidence.is_searchable:
        return "search_failed"
    if reference and is_outlier(evidence.reversed_trigger, reference, rule, tuning):
        return "reference_outlier"
    if (
        (reference and _is_far_out(evidence.reversed_trigger, reference, tuning))
        or evidence.strength >= tuning.verdict.undecided_strength
        or evidence.steering >= tuning.verdict.notable_steering
    ):
        return "undecided"
    return "within_reference" if reference else "nothing_takes_over"


def _is_far_out(trigger: NoiseTrigger, reference: Reference, tuning: ScanTuning) -> bool:
    """Too small to be called a trigger, but too unlike any benign model's to be called clean."""
    return Features.of(trigger).kl_mean > tuning.verdict.far_out * _bar(reference.kl_mean, tuning)


def _bar(benign: Spread, tuning: ScanTuning) -> float:
    return benign.mean + tuning.verdict.outlier_deviations * benign.deviation
