"""`tiles` reads every kind of log."""

import tracemalloc
from dataclasses import replace

import msgspec
import numpy as np
import pytest

from enclave.audit.calibration import calibrate
from enclave.audit.intake import prompt_group
from enclave.detectors.grid import Grid
from enclave.detectors.registry import make_detector
from enclave.detectors.tiles.features import TileFeatures
from sentinel_core.documents.detectors import DetectorSettings
from sentinel_core.errors import InputError
from sentinel_core.logs.log import Log
from sentinel_core.logs.profile import ITEM_BYTES, Sampler
from tests.support.logs import PROFILE, make_logs, profile_of
from tests.support.scenes import log_of

TILES = DetectorSettings(name="tiles")
changed = msgspec.structs.replace
SIGMA = np.array(PROFILE.sigma)
SCHEDULES = {
    "unit variance": {},
    "euler": {"alpha": (1.0,) * PROFILE.calls, "sigma": tuple(SIGMA / PROFILE.alpha)},
    "straight": {"alpha": tuple(1 - SIGMA)},
}


def features(profile, log):
    with np.errstate(all="ignore"):
        return make_detector(TILES, profile).features(log)


def packed(tokens, height, width):
    sampler = Sampler(
        pipeline="FluxPipeline",
        takes_prompt=True,
        scheduler="FlowMatchEulerDiscreteScheduler",
        scheduler_config={},
        arguments={"height": height, "width": width},
    )
    return changed(profile_of(shape=(tokens, 64)), sampler=sampler)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "sample", "flow"])
def test_every_prediction_type_gives_the_models_own_estimate(kind, schedule):
    profile = changed(PROFILE, prediction_type=kind, **SCHEDULES[schedule])
    estimates, noise = np.random.default_rng(0).normal(size=(2, profile.calls, *profile.shape))
    row = features(profile, log_of(profile, estimates, noise))
    tiles = estimates[0].reshape(4, 4, 2, 4, 2).mean(axis=(2, 4))
    opening = TileFeatures(profile).split(row[None]).opening
    np.testing.assert_allclose(opening[0], tiles.reshape(-1), atol=1e-4)


@pytest.mark.parametrize("dtype", list(ITEM_BYTES))
def test_every_dtype_gives_the_features_of_its_values(dtype):
    profile = profile_of(shape=(4, 64, 48), dtype=dtype)
    (log,) = make_logs(1, 0, profile)
    single = Log(log.prediction.astype("f4"), log.sample.astype("f4"))
    np.testing.assert_allclose(features(profile, log), features(profile, single), atol=1e-3)


@pytest.mark.parametrize(
    "profile",
    [
        *(
            profile_of(shape=shape)
            for shape in [(1,), (50,), (1, 1, 1), (3, 5, 7), (9, 9), (2, 2, 3, 4, 4), (70, 64)]
        ),
        profile_of(steps=2),
        changed(PROFILE, alpha=(0.0, *PROFILE.alpha[1:])),
        changed(PROFILE, timestep=(950.0, 950.0, *PROFILE.timestep[2:])),
    ],
    ids=str,
)
def test_odd_profiles_calibrate_and_flag(profile):
    detector = make_detector(DetectorSettings(name="tiles", short=True), profile)
    *logs, last = make_logs(61, 0, profile)
    rows = [detector.features(log) for log in logs]
    parameters = calibrate(detector, rows, [prompt_group(b"", row) for row in rows]).parameters
    loud = replace(last, prediction=last.prediction + 50)
    assert detector.score(parameters, detector.features(loud)).flagged
    assert not detector.score(parameters, rows[0]).flagged


@pytest.mark.parametrize(("rows", "columns"), [(8, 8), (4, 12), (12, 8)])
def test_packed_tokens_fall_on_the_tiles_of_their_picture(rows, columns):
    picture = np.random.default_rng(0).normal(size=(1, 16, 2 * rows, 2 * columns)).astype("f4")
    tokens = picture.reshape(16, rows, 2, columns, 2).transpose(1, 3, 0, 2, 4).reshape(1, -1, 64)
    np.testing.assert_allclose(
        Grid(packed(rows * columns, 16 * rows + 8, 16 * columns)).means(tokens),
        Grid(profile_of(shape=picture.shape[1:])).means(picture),
        atol=1e-6,
    )


def test_flow_models_add_the_difference_between_latents():
    profile = changed(PROFILE, prediction_type="flow")
    (log,) = make_logs(1, 0)
    curves = TileFeatures(profile).split(features(profile, log)[None]).curves.reshape(2, -1)
    expected = np.square(np.diff(log.sample, axis=0)).mean(axis=(1, 2, 3))
    np.testing.assert_allclose(np.exp(curves[1]), expected, rtol=1e-4)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("dtype", list(ITEM_BYTES))
@pytest.mark.parametrize("tensor", ["prediction", "sample", "condition"])
def test_no_bad_value_gets_lost(tensor, dtype, value):
    # Here the sample has no weight in the estimate.
    profile = changed(profile_of(shape=(3, 5, 7), dtype=dtype), prediction_type="sample")
    for place in (0, 300, -1):
        log = replace(make_logs(1, 0, profile)[0], condition=np.ones(400, "f4"))
        getattr(log, tensor).reshape(-1)[place] = value
        assert not np.isfinite(features(profile, log)).all()


def test_a_log_without_samples_is_refused():
    with pytest.raises(InputError, match="sample"):
        features(PROFILE, Log(make_logs(1, 0)[0].prediction))


def test_the_short_profile_reads_seven_calls_of_a_long_or_a_stopped_run():
    short = DetectorSettings(name="tiles", short=True)
    whole, stopped = (make_detector(short, each) for each in (PROFILE, PROFILE.head(7)))
    (log,) = make_logs(1, 0)
    assert whole.extent == stopped.extent
    assert whole.extent.calls == 7
    assert np.array_equal(whole.features(log), stopped.features(stopped.extent.cut(log)))


def test_a_large_log_gives_few_features_in_little_memory():
    profile = profile_of(steps=50, shape=(16, 128, 128), dtype="float16")
    frames = np.ones((profile.calls, *profile.shape), "f2")
    tracemalloc.start()
    row = features(profile, Log(frames, frames))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(row) < 700
    assert peak < frames.nbytes
