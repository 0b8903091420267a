import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from enclave.audit.calibration import calibrate
from enclave.detectors.tnc import TncDetector, boundary
from sentinel_core.errors import CalibrationError
from sentinel_core.logs.log import Log, numpy_dtype
from sentinel_core.logs.profile import ITEM_BYTES
from tests.support.logs import PROFILE, make_logs, profile_of


def algorithm_1(clean, test, timesteps):
    """The paper's equations 4 to 8 in plain float64, over whole runs in sampling order."""

    def tnc(run, i):
        pairs = zip(run[i].ravel().tolist(), run[i + 1].ravel().tolist(), strict=True)
        return math.fsum((a - b) ** 2 for a, b in pairs) / run[i].size

    window = [i for i in range(len(timesteps) - 1) if timesteps[i] >= 400]
    mu = {i: sum(tnc(run, i) for run in clean) / len(clean) for i in window}
    sigma = {
        i: math.sqrt(sum((tnc(run, i) - mu[i]) ** 2 for run in clean) / (len(clean) - 1))
        for i in window
    }
    largest, smallest = max(sigma.values()), min(sigma.values())
    k = {i: 2.5 + (6 - 2.5) * (largest - sigma[i]) / (largest - smallest + 1e-12) for i in window}
    anomalous = [i for i in window if tnc(test, i) > mu[i] + k[i] * sigma[i]]
    score = max((tnc(test, i) - mu[i]) / (k[i] * sigma[i]) for i in window)
    return score, max(anomalous, default=None)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    seed=st.integers(0, 2**32),
    steps=st.integers(2, 14),
    shape=st.lists(st.integers(1, 5), min_size=1, max_size=3),
    dtype=st.sampled_from(list(ITEM_BYTES)),
    scale=st.sampled_from([0.01, 1.0, 30.0]),
    jump=st.floats(1, 4),
)
def test_tnc_agrees_with_the_papers_equations(seed, steps, shape, dtype, scale, jump):
    rng = np.random.default_rng(seed)
    changes = rng.normal(size=(13, steps, *shape))
    changes *= scale * rng.uniform(0.5, 2, steps).reshape(-1, *[1] * len(shape))
    changes[-1, rng.integers(steps)] *= jump
    runs = changes.cumsum(axis=1).astype(numpy_dtype(dtype))
    profile = profile_of(steps, shape, dtype)
    detector = TncDetector(profile)

    *rows, row = (detector.features(Log(run[: profile.calls])) for run in runs)
    judgement = detector.score(boundary(np.stack(rows)), row)

    exact = runs.astype(np.float64)
    score, last_step = algorithm_1(exact[:-1], exact[-1], np.linspace(950, 0, steps))
    assert judgement.score == pytest.approx(score, rel=1e-4, abs=1e-4)
    assert judgement.last_step == last_step


def test_a_pair_is_in_the_window_when_its_noisier_member_is():
    profile = profile_of(steps=50, start=980)
    assert profile.timestep[-2:] == (400, 380)
    assert len(TncDetector(profile).features(make_logs(1, 0, profile)[0])) == 30


def calibrated_on(logs, groups=None, **options):
    detector = TncDetector(PROFILE)
    groups = groups or [b"%d." % number for number in range(len(logs))]
    return calibrate(detector, [detector.features(log) for log in logs], groups, **options)


def scaled(logs, factor):
    return [Log(log.prediction * factor) for log in logs]


@pytest.mark.parametrize(
    ("logs", "cause"),
    [
        (make_logs(49, 0), "too few samples"),
        (make_logs(1, 0) * 100, "zero variance"),
        (make_logs(99, 0) + scaled(make_logs(1, 1), np.nan), "NaN or infinity"),
        (make_logs(99, 0) + scaled(make_logs(1, 1), np.inf), "NaN or infinity"),
        (make_logs(99, 0) + scaled(make_logs(1, 1), 10), "dominant outliers"),
        (make_logs(97, 0) + scaled(make_logs(3, 1), 10), "dominant outliers"),
    ],
)
def test_calibration_refuses_what_would_blind_the_baseline(logs, cause):
    with pytest.raises(CalibrationError, match=cause):
        calibrated_on(logs)


def test_the_false_alarm_count_comes_from_samples_left_out_of_the_fit():
    """Copies of one odd sample widen a boundary that is fitted on them enough to pass it."""
    detector, clean = TncDetector(PROFILE), make_logs(60, 0)
    odd = scaled(make_logs(1, 1), 1.35) * 12
    groups = [b"%d." % number for number in range(60)]
    with_odd = calibrated_on(clean + odd, groups + [b"odd"] * 12)
    rows = [detector.features(log) for log in clean + odd]
    assert not any(detector.score(with_odd.parameters, row).flagged for row in rows)
    assert (with_odd.held_out, with_odd.false_alarms) == (61, 1)


def test_a_few_triggered_samples_in_traffic_do_not_blind_the_baseline():
    calibrated = calibrated_on(make_logs(190, 0) + make_logs(10, 1, spike_at=3), from_traffic=True)
    detector = TncDetector(PROFILE)
    fresh = [detector.features(log) for log in make_logs(20, 2, spike_at=3)]
    assert calibrated.set_aside == 10
    assert all(detector.score(calibrated.parameters, row).flagged for row in fresh)
