"""Every number that steers a replay. All were set on the testbed's development models."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class ReplayTuning:
    """Replay's tolerances, and what its report assumes."""

    # In units of the measured rounding error: for one step, and for a log's checked steps together.
    step_tolerance: float = 5.0
    log_tolerance: float = 2.5
    # For how much calmer a logged step is than the model's. Rounding points anywhere, but smoothing
    # points back, so this can be tighter. In bfloat16 an anomaly would fit within the other two.
    calm_tolerance: float = 1.0
    # In units of the precision's spacing. A sampler's step is a few operations on each value.
    sample_tolerance: float = 2.0
    # Between unit vectors that two CPUs computed in float32.
    embedding_tolerance: float = 1e-3
    # Relative and absolute, between the profile's noise levels and the scheduler's.
    schedule_tolerance: tuple[float, float] = (1e-3, 1e-5)
    # Where rounding alone moves a prediction by this share, a match would prove nothing.
    blurred: float = 0.1
    # The norms of two draws of n values of noise differ by about 1 / sqrt(n). So many are allowed.
    noise_deviations: float = 8.0

    # Rounding to the nearest number errs by about this share of the spacing between numbers.
    rounding_share: float = 1 / 3
    # TF32, which is what a GPU makes of float32 in a network's layers, though not in a sampler.
    finest_layer_spacing: float = 2.0**-10
    # Machines disagree about the last bits of a float32 schedule, which a sampler then magnifies.
    finest_sampler_spacing: float = 2.0**-15

    # Besides the chance that one forged log escapes, the report gives it for this share forged.
    forged_share: float = 0.1


REPLAY_TUNING = ReplayTuning()
