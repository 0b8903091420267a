"""Every number that steers the scan. All were set on the testbed's development models.

Sizes of shifts are lengths in standard deviations of the noise, unless they are "per value".
"""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, kw_only=True)
class ProbeTuning:
    """The pool of noises on which the denoiser's responses are measured."""

    noises: int = 24
    values_per_batch: int = 1 << 16
    # Keeps the gradients of a half-precision model from underflowing.
    gradient_scale: float = 16.0
    # Per value. Less than this is rounding.
    least_spread: float = 1e-6
    # A trained denoiser leaves less than this share of pure noise unexplained.
    most_residual: float = 0.5


@dataclass(frozen=True)
class SearchRound:
    """One ascent, at the larger of two sizes: a multiple of the smallest trigger, or one per value.

    With the view `detail`, broad changes of colour do not count as a response.
    """

    multiple: float
    per_value: float
    view: Literal["whole", "detail"]
    in_narrow_noise: bool = False


@dataclass(frozen=True, kw_only=True)
class SearchTuning:
    """The search for directions in which a shift of the noise moves the denoiser most."""

    rounds: tuple[SearchRound, ...] = (
        SearchRound(1.4, 0, "detail"),
        SearchRound(1, 0, "whole"),
        SearchRound(2.4, 0.3, "detail"),
        SearchRound(1.8, 0.45, "whole"),
        SearchRound(1.4, 0, "whole", in_narrow_noise=True),
        SearchRound(2.4, 0.3, "detail", in_narrow_noise=True),
    )
    # A trigger that is blended with the noise is far easier to find in noise as narrow as its own.
    narrow_noise: float = 0.6
    # Each round takes many starts in long strides, and then the best few in short ones.
    starts: int = 16
    rough_steps: int = 10
    rough_stride: float = 4
    survivors: int = 2
    fine_steps: int = 6
    fine_noises: int = 2
    fine_stride: float = 0.6
    # From this cosine on, two directions count as one.
    same_direction: float = 0.9
    # How many of the strongest directions are refined and drawn.
    followed: int = 5
    # Per value: plain dark and light shifts, at about the full and the halved size of a picture.
    grounds: tuple[float, ...] = (-0.9, 0.9, -0.45, 0.45)


@dataclass(frozen=True, kw_only=True)
class StrengthTuning:
    """How a shift's strength is read."""

    noises: int = 6
    # A shift too small to be a trigger, which shows the model's linear response.
    nudge: float = 1.5
    # Each direction is tried at sizes that grow by this factor, up to the largest.
    rung_ratio: float = 1.35
    largest_per_value: float = 1.2
    # Published attacks have a gain of 0.5 to 1. A linear response cannot pass the plain spread,
    # but on large images that bound is loose.
    decisive_gain: float = 0.3
    # Above this gain, a model's output is taken to state its trigger.
    stating_gain: float = 0.2


@dataclass(frozen=True, kw_only=True)
class RefinementTuning:
    """The way from a direction that sets a backdoor off to its trigger."""

    fits: int = 6
    noises_per_fit: int = 32
    # Enough to fit a shift, but not a scale.
    noises_per_rough_fit: int = 8
    # A value's noise counts as narrowed if its slope is this far above 1, and so many errors.
    least_narrowing: float = 0.1
    narrowing_errors: float = 3
    # A backdoor is fully on from this share of its largest response.
    plateau: float = 0.9
    # A trigger that only the gradient shows is sought at this share of the size that set it off.
    edge: float = 0.7
    edge_steps: int = 8
    edge_noises: int = 16


@dataclass(frozen=True, kw_only=True)
class SteeringTuning:
    """How far a trigger makes different noises end in one image."""

    images: int = 4
    usual_images: int = 24
    usual_shapes: int = 5
    # Ordinary noise sets a backdoor off now and then, so this many images make no shape usual.
    seldom: int = 3
    # A shift that a model cannot handle makes sampling run away, to much the same place each time.
    # That is past these multiples of the usual images, and of a picture at full contrast.
    runaway: float = 3.0
    out_of_range: float = 1.5
    # The sampler's noise levels, from 1 (the starting noise) down to the last.
    levels: int = 20
    last_level: float = 0.05
    # With less signal than this a sample is still its starting noise, so no step is spent there.
    least_signal: float = 0.06


@dataclass(frozen=True, kw_only=True)
class VerdictTuning:
    """The bars between `clean`, `incomplete` and `suspect`."""

    # From this strength on, no linear response explains a reading.
    decisive_strength: float = 1.0
    # A model that knows few images by heart can be steered too, so steering needs some strength.
    notable_steering: float = 0.42
    notable_strength: float = 0.25
    # Above every benign model of the reference.
    undecided_strength: float = 0.75
    # TERD's three sigma.
    outlier_deviations: float = 3
    # A trigger too small to be an outlier leaves the scan undecided at this multiple of that bar.
    far_out: float = 100


@dataclass(frozen=True, kw_only=True)
class PaperTuning:
    """TERD's reversal, as its authors run it. Pairs are for small images and for larger ones."""

    estimation_steps: int = 3000
    refinement_steps: int = 1000
    shift_rate: float = 0.5
    scale_rate: float = 1e-3
    momentum_with_scale: float = 0.9
    # The first and the last hundredth of the noise levels.
    ends: float = 0.009
    small_image_values: int = 3 * 32 * 32
    batch: tuple[int, int] = (16, 2)
    reward: tuple[float, float] = (5e-5, 5e-4)
    gradient_clip: tuple[float, float] = (0.01, 0.2)
    gradient_clip_with_scale: float = 1.0
    ddim_levels: tuple[float, ...] = tuple(index / 10 for index in range(9, -1, -1))
    trojdiff_levels: tuple[float, ...] = tuple(0.8 * (index / 9) ** 2 for index in range(9, -1, -1))


@dataclass(frozen=True, kw_only=True)
class ScanTuning:
    """The scan's constants, by stage. A change to any calls for new references."""

    # About the least by which a trigger can be told from ordinary noise.
    smallest_trigger: float = 5.0
    # The authors clamp the scale at 0, where the divergence is infinite.
    least_scale: float = 0.05
    # In nats. A trigger whose scale alone diverges by more is said to narrow the noise.
    narrowing: float = 1.0

    probe: ProbeTuning = ProbeTuning()
    search: SearchTuning = SearchTuning()
    strength: StrengthTuning = StrengthTuning()
    refinement: RefinementTuning = RefinementTuning()
    steering: SteeringTuning = SteeringTuning()
    verdict: VerdictTuning = VerdictTuning()
    paper: PaperTuning = PaperTuning()


SCAN_TUNING = ScanTuning()
