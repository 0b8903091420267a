import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from provider_client import Spool
from provider_client.spool.store import Entry, Label
from provider_client.spool.writer import SpoolWriter
from sentinel_core.crypto.stream import Segment
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.signing import Signed
from sentinel_core.errors import DamagedFileError, InputError
from sentinel_core.logs.log import Extent
from tests.support.logs import PROFILE, make_logs, profile_of, prompts_of


def flipped(data, position):
    return data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]


def test_damaged_files_leave_only_their_samples_unchecked(calibrated):
    calibrated.serve(make_logs(30, 2))
    damages = {
        3: lambda data: flipped(data, 0),
        4: lambda data: flipped(data, 100),
        7: lambda data: data[:5000],
        9: lambda data: flipped(data, 5000),
        20: lambda data: flipped(data, 6000),
        21: lambda data: calibrated.provider.spool.traffic()[0].read_bytes(),
    }
    for position, damage in damages.items():
        path = calibrated.provider.spool.traffic()[position]
        path.write_bytes(damage(path.read_bytes()))
    audit = calibrated.audit_traffic().verified.audit
    assert audit.positions("unchecked") == list(damages)
    assert {audit.samples[position].reason for position in damages} == {"omitted"}
    assert len(calibrated.auditor.receive().reports) == 1


@pytest.mark.parametrize("extent", [Extent(7), Extent(7, True), Extent(8, True), Extent(13, True)])
def test_no_key_leaves_for_calls_that_the_request_does_not_need(world, extent):
    profile = profile_of(shape=(4, 128, 64))  # a segment holds 8 calls
    (log,) = make_logs(1, 1, profile)
    world.serve([log], profile=profile)
    with world.provider.spool.open(world.provider.spool.traffic()[0]) as entry:
        parts, read = entry.parts(extent), entry.log(extent)
    sent = [each.open(None) if isinstance(each, Segment) else each for each in parts]
    assert b"".join(sent) == b"".join(extent.cut(log).tensors()) == b"".join(read.tensors())


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: flipped(data, 5000)])
def test_a_damaged_log_of_a_challenge_is_made_again_and_not_left_out(calibrated, damage):
    request = calibrated.challenge()
    path = calibrated.provider.spool.request_path(Signed.load(request).digest, 3)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(DamagedFileError, match=r"3\.log is missing or damaged"):
        calibrated.provider.submit(request)
    with pytest.raises(InputError, match="lacks 1 of"):
        calibrated.provider.submit(request)
    assert not calibrated.auditor.receive().reports


def test_a_spool_does_not_open_under_a_wrong_key(world, tmp_path):
    Identity.create(tmp_path / "other", "provider")
    shutil.copytree(world.provider.spool.folder, tmp_path / "other" / "spool")
    with pytest.raises(InputError, match="another key"):
        Spool(tmp_path / "other")


def test_a_traffic_request_starts_where_the_last_one_ended(calibrated):
    for count in (20, 7):
        calibrated.serve(make_logs(count, count))
        assert len(calibrated.audit_traffic().verified.audit.samples) == count
        calibrated.auditor.receive()


def test_flagged_prompts_stay_out_of_a_calibration_on_traffic(calibrated):
    calibrated.serve(make_logs(70, 2) + make_logs(30, 3, spike_at=2))
    flagged = len(calibrated.audit_traffic().flagged)
    request = calibrated.auditor.request_calibration(
        calibrated.offer, traffic=True, samples=100, detector="tnc"
    )
    with pytest.raises(InputError, match=f"asks for 100, and {100 - flagged} of"):
        calibrated.provider.submit(request.path)


def poisoned(name, value):
    def change(tensors, metadata):
        tensors[name][-1] = value

    return change


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (poisoned("prediction", np.nan), "row 4 of `prediction` holds NaN or infinity"),
        (poisoned("sample", np.inf), "row 4 of `sample` holds NaN or infinity"),
        (poisoned("sigma", np.nan), "NaN or infinity"),
        (poisoned("timestep", 999), "sampling order"),
        (lambda t, m: t.update(timestep=t["timestep"] / 1000), "fewer than two logged steps"),
        (
            lambda t, m: t.update(alpha=t["alpha"][:-1]),
            r"`alpha` has shape \[12\]; expected \[13\]",
        ),
        (lambda t, m: t.update(condition=np.zeros((4, 3), "f4")), "`condition` has shape"),
        (lambda t, m: t.update(prediction=t["prediction"].astype("i4")), "must be one of F16"),
        (lambda t, m: t.pop("sigma"), "lacks the tensors sigma"),
        (lambda t, m: m.pop("prediction_type"), "lacks `prediction_type`"),
        (lambda t, m: m.update(prediction_type="eps"), "prediction_type"),
        (lambda t, m: m.update(sentinel_format="sentinel-trajectories/2"), "only the format"),
    ],
)
def test_a_bad_trajectory_file_is_named_and_nothing_is_imported(world, change, cause):
    path = world.trajectory_file(make_logs(5, 1))
    tensors, metadata = load_file(path), {"prediction_type": "epsilon", "format": "pt"}
    change(tensors, metadata)
    save_file(tensors, path, metadata)
    with pytest.raises(InputError, match=cause):
        world.provider.import_traffic(path, weights=world.weights)
    assert not world.provider.spool.traffic()


def test_an_import_that_does_not_fit_the_request_says_how(calibrated):
    request = calibrated.auditor.request_challenge(calibrated.offer, prompts_of(3)).path
    profile = profile_of(shape=(4, 8, 16))
    with pytest.raises(InputError, match=r"shape is \[4, 8, 16\], not \[4, 8, 8\]"):
        calibrated.provider.import_answer(
            calibrated.trajectory_file(make_logs(3, 1, profile), profile), request=request
        )
    with pytest.raises(InputError, match="holds 2 logs, for 3 prompts"):
        calibrated.provider.import_answer(
            calibrated.trajectory_file(make_logs(2, 1)), request=request
        )


def written(spool, entries):
    writer = SpoolWriter(spool, 1)
    writer.put(SimpleNamespace(images=len(entries), size=1, entries=lambda: entries))
    writer.flush()


def test_what_the_cap_or_the_retention_takes_shows_as_unchecked(calibrated):
    def entries(count):
        label = Label(calibrated.model_digest, PROFILE, b"", None)
        return [Entry(label, log) for log in make_logs(count, count)]

    home, size = calibrated.provider.home, 2 * PROFILE.calls * PROFILE.frame_bytes
    written(Spool(home, max_gib=3.5 * size / 2**30), entries(5))
    expired = calibrated.provider.spool.traffic()[0]
    os.utime(expired, (0, time.time() - 31 * 86_400))
    written(Spool(home), entries(1))
    audit = calibrated.audit_traffic().verified.audit
    # Past the cap only prompts are kept, and these weights cannot run them again.
    reasons = ["omitted", None, None, "no_baseline_fits", "no_baseline_fits", None]
    assert ([each.reason for each in audit.samples], audit.verdict) == (reasons, "incomplete")


def test_an_answered_challenge_stays_for_the_retention_that_the_server_set(calibrated):
    Spool(calibrated.provider.home, retention_days=90)
    calibrated.connect(calibrated.wire)
    folders = []
    for days in (91, 89, 0):
        report = calibrated.provider.submit(
            calibrated.challenge(make_logs(2, days))
        ).verified.report
        folders.append(calibrated.provider.spool.request_path(report.request_digest, 0).parent)
        os.utime(folders[-1], (0, time.time() - days * 86_400))
    calibrated.connect(calibrated.wire)
    assert [folder.exists() for folder in folders] == [False, True, True]


def test_only_the_provider_can_list_any_folder_of_the_spool(calibrated):
    calibrated.serve(make_logs(30, 2))
    calibrated.audit_traffic()
    spool = calibrated.provider.spool.folder
    assert {each.stat().st_mode & 0o777 for each in spool.glob("**/")} == {0o700}


@pytest.mark.parametrize("bound", [0, -1, float("nan"), float("inf")])
def test_a_bound_that_means_nothing_is_refused_and_not_remembered(world, bound):
    with pytest.raises(InputError, match="above 0"):
        Spool(world.provider.home, retention_days=bound)
    Spool(world.provider.home)


def test_an_import_that_broke_off_adds_no_log_twice(world, monkeypatch):
    spool, file = world.provider.spool, world.trajectory_file(make_logs(5, 1))
    reserve = spool.retention.reserve

    def until_the_third(size, **kind):
        if len(spool.traffic()) == 2:
            raise KeyboardInterrupt
        return reserve(size, **kind)

    with monkeypatch.context() as patch:
        patch.setattr(spool.retention, "reserve", until_the_third)
        with pytest.raises(KeyboardInterrupt):
            world.provider.import_traffic(file, weights=world.weights)
    world.provider.import_traffic(file, weights=world.weights)
    assert len(spool.traffic()) == 5
