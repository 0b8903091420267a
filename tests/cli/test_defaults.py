"""What the commands work out for themselves must be what the user would have typed."""

import shutil

import pytest
from msgspec.structs import replace

from auditor_client.planning.defaults import open_finding, repeated_calibration
from provider_client.offering import served_dtype
from provider_client.requests.pending import latest_finding, waiting_request
from sentinel_core.errors import InputError
from tests.support.logs import make_logs, profile_of, prompts_of
from tests.support.reports import SAMPLED
from tests.support.world import World


def test_each_waiting_request_gets_its_turn_and_a_stranger_s_none(calibrated, tmp_path):
    provider = calibrated.provider
    with pytest.raises(InputError, match="holds no request"):
        waiting_request(provider)
    older, newer = (shutil.copy(calibrated.challenge(), provider.home) for _ in range(2))
    stranger = World(tmp_path / "other")
    stranger.describe()
    shutil.copy(stranger.calibration(), provider.home)
    for expected in (newer, older, newer):
        assert str(waiting_request(provider)) == expected
        provider.submit(expected)


def test_a_repair_s_calibration_and_reaudit_need_no_arguments(calibrated):
    auditor, provider = calibrated.auditor, calibrated.provider
    with pytest.raises(InputError, match="calls for a repair"):
        latest_finding(provider)
    found = provider.submit(calibrated.challenge(make_logs(30, 3, spike_at=4)))
    provider.submit(calibrated.challenge(prompts=prompts_of(30, "later")))
    auditor.receive()
    assert latest_finding(provider) == found.path
    with pytest.raises(InputError, match="no open finding about other weights"):
        open_finding(auditor, calibrated.offer)
    assert repeated_calibration(auditor, calibrated.offer, {})["detector"] == "tnc"

    calibrated.model_digest = "a" * 64
    calibrated.describe()
    assert open_finding(auditor, calibrated.offer).name == found.path.name
    repeated = repeated_calibration(auditor, calibrated.offer, {"samples": 80})
    assert [each.prompt for each in repeated["prompts"]] == prompts_of(100)
    assert (repeated["detector"], repeated["samples"]) == ("tiles", 80)
    assert "short" not in repeated_calibration(auditor, calibrated.offer, {"detector": "tnc"})


def test_an_offer_takes_its_precision_from_captured_traffic_only(world):
    half = profile_of(dtype="float16")
    world.serve(make_logs(1, 0, half), profile=half)
    assert served_dtype(world.provider.spool) == "float32"
    captured = replace(half, sampler=SAMPLED.sampler)
    world.serve(make_logs(1, 0, half), profile=captured)
    assert served_dtype(world.provider.spool) == "float16"


def test_a_missing_extra_is_named_without_a_traceback(world, sentinel, monkeypatch):
    def load(*_):
        raise ModuleNotFoundError(name="torch")

    monkeypatch.setattr("provider_client.models.store.ModelStore.load_model", load)
    code, shown = sentinel("provider", "describe", world.folder, "--home", world.provider.home)
    assert code == 1
    assert ".[provider]" in shown["message"]
