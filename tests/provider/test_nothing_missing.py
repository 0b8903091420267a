"""Crashes, deletions, late files and wrong clocks lose nothing, or show as unchecked."""

import random
import signal
import stat
import subprocess
import sys
import time
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from msgspec.structs import replace

from provider_client.spool import clock, retention
from provider_client.spool.file import Entry, Label
from provider_client.spool.outside.importing import weights_digest
from provider_client.spool.outside.log_writer import LogWriter
from provider_client.spool.store import Spool
from sentinel_core.documents.request import Period
from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Sampler
from tests.support.capturing import ALWAYS, entries, kept, new_spool
from tests.support.logs import PROFILE, make_logs

MODEL, DAY = "0" * 64, 86_400
STEPS = {"timestep": [900, 600, 300, 0], "alpha": [0.1, 0.5, 0.8, 1], "sigma": [1, 0.8, 0.6, 0]}


@pytest.fixture
def spool(tmp_path):
    return new_spool(tmp_path / "provider")


def tensors(value=1.0):
    both = np.full((2, 4, 4, 32, 32), value, np.float32)
    return {"prediction": both[0], "sample": both[1]} | STEPS


def serve(spool, *prompts, **arguments):
    with LogWriter(spool, model_digest=MODEL) as writer:
        for prompt in prompts:
            writer.add(prompt, **arguments)


def now():
    return datetime.now(UTC)


@contextmanager
def clock_off_by(days):
    real = time.time_ns
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(time, "time_ns", lambda: real() + days * DAY * 10**9)
        patch.setattr(time, "time", lambda: time.time_ns() / 1e9)
        yield


SERVER = """
import os, sys, time
from provider_client.spool.outside.log_writer import LogWriter
from provider_client.spool.store import Spool

Spool.add_captured = lambda *_, **__: time.sleep(60)
with LogWriter(Spool(sys.argv[1]), model_digest="0" * 64) as writer:
    for _ in range(3):
        writer.add("a boot")
    assert "torch" not in sys.modules
    os.kill(os.getpid(), int(sys.argv[2]))
"""


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_servers_queue_shows_as_unchecked(spool, number):
    done = subprocess.run([sys.executable, "-c", SERVER, spool.home, str(int(number))])
    assert (done.returncode, kept(spool)) == (-number, [None] * 3)


def test_deleted_files_and_a_torn_journal_hide_no_image(spool):
    with LogWriter(spool, model_digest=MODEL) as writer:
        next((spool.folder / "journal").iterdir()).unlink()
        writer.add("first")
        with next((spool.folder / "journal").iterdir()).open("ab") as file:
            file.write(b'\n{"since":1,"na')
        writer.add("second")
    spool.add_imported([Entry(Label(MODEL, PROFILE, b"", None), *make_logs(1, 0))], b"")
    for path in spool.traffic():
        path.unlink()
    assert kept(spool) == [None] * 3
    assert stat.S_IMODE((spool.folder / "traffic").stat().st_mode) == 0o700


def test_each_image_is_due_once_whenever_it_arrives(spool):
    def audit(auditor="one"):
        period = Period(reached.get(auditor, ALWAYS.since), now())
        paths = spool.due(period, auditor)
        spool.mark_audited(period, auditor, paths)
        reached[auditor] = period.until
        return len(paths)

    reached = {}
    serve(spool, "on time")
    assert audit() == 1
    for days in (-3, 3):
        with clock_off_by(days):
            serve(spool, "by a wrong clock")
    serve(spool, "on time")
    assert [audit(), audit(), audit("another")] == [3, 0, 4]


def test_activity_names_the_times_when_nothing_was_capturing(spool):
    start = now()
    serve(spool, "a boot")
    stopped = now()
    time.sleep(0.3)
    resumed = now()
    with LogWriter(spool, model_digest=MODEL):
        time.sleep(0.3)
        activity = spool.activity(Period(start - timedelta(hours=1), now()))
    before, between = activity.idle
    assert before.since == start - timedelta(hours=1) and before.until >= start  # noqa: PT018
    assert between.since <= stopped < resumed <= between.until
    assert (activity.served, activity.logged, activity.trajectories) == (1, 1, 0)
    assert activity.idle_seconds > 3600.3


@pytest.mark.parametrize(("writing", "sweeping"), [(0, 4_000), (-4_000, 0)])
@pytest.mark.parametrize("rebooted", [False, True])
def test_a_wrong_clock_deletes_nothing(spool, tmp_path, monkeypatch, writing, sweeping, rebooted):
    with clock_off_by(writing):
        serve(Spool(spool.home), "a boot")
    if rebooted:
        (tmp_path / "boot").write_text("another")
        monkeypatch.setattr(clock, "_BOOT_ID", tmp_path / "boot")
        monkeypatch.setattr(clock, "_uptime", lambda: 60)
    with clock_off_by(sweeping):
        Spool(spool.home).retention.sweep()
    assert kept(spool) == [("a boot", False)]


def test_retention_holds_without_capture_as_time_really_passes(spool, monkeypatch):
    spool.add_imported([Entry(Label(MODEL, PROFILE, b"", None), *make_logs(1, 0))], b"")
    uptime, found = clock._uptime(), []
    for days in (29, 31, 400):
        monkeypatch.setattr(clock, "_uptime", lambda days=days: uptime + days * DAY)
        Spool(spool.home).retention.sweep()
        found.append(kept(spool))
    assert found == [[("", True)], [None], []]


def test_near_the_cap_only_prompts_are_kept_and_a_lower_cap_drops_trajectories_first(spool):
    serve(Spool(spool.home, max_gib=250_000 / 2**30), "a", "b", "c", **tensors())  # 98 kB each
    assert kept(spool) == [("a", True), ("b", True), ("c", False)]
    Spool(spool.home, max_gib=150_000 / 2**30).retention.sweep()
    assert kept(spool) == [("a", False), ("b", True), ("c", False)]


def test_an_import_stops_at_the_cap_and_goes_on_when_there_is_room(spool):
    logs = [Entry(Label(MODEL, PROFILE, b"", None), log) for log in make_logs(5, 0)]
    size = 2 * PROFILE.calls * PROFILE.frame_bytes
    with pytest.raises(InputError, match=r"stopped after 2 logs.*max_gib"):
        Spool(spool.home, max_gib=2.7 * size / 2**30).add_imported(logs, b"")
    Spool(spool.home, max_gib=1).add_imported(logs, b"")
    assert kept(spool) == [("", True)] * 5


def test_the_public_writer_keeps_the_prompt_whatever_the_tensors(spool):
    good = tensors(2.0)
    with LogWriter(spool, model_digest=MODEL) as writer:
        writer.add("good", seed=7, **good)
        good["prediction"][:] = 0
        writer.add("not a number", **tensors(np.nan))
        with pytest.raises(InputError, match=r"`alpha` has shape \(1,\)"):
            writer.add("malformed", **tensors() | {"alpha": [1]})
        with pytest.raises(InputError, match="must be text"):
            writer.add(None)
    assert kept(spool) == [("good", True), ("not a number", False), ("malformed", False), None]
    for path in spool.traffic()[1:]:
        path.unlink()
    for path in (spool.folder / "journal").iterdir():
        path.unlink()
    (entry,) = entries(spool)
    assert (entry.label.seed, entry.label.profile.timestep) == (7, (900, 600, 300))
    assert (entry.log.prediction == 2).all()


def test_a_digest_of_weights_follows_linked_folders(tmp_path):
    for name in ("plain/unet", "other", "linked"):
        (tmp_path / name).mkdir(parents=True)
    for name, content in [("plain/unet/w", "1"), ("other/w", "2"), ("plain/.hidden", "")]:
        (tmp_path / name).write_text(content)
    digests = []
    for target in ("plain/unet", "other"):
        (tmp_path / "linked/unet").symlink_to(tmp_path / target)
        digests.append(weights_digest(tmp_path / "linked"))
        (tmp_path / "linked/unet").unlink()
    assert weights_digest(tmp_path / "plain") == digests[0] != digests[1]
    for target, cause in [("linked", "holds it"), ("nowhere", "not there")]:
        (tmp_path / "linked/link").symlink_to(tmp_path / target)
        with pytest.raises(InputError, match=cause):
            weights_digest(tmp_path / "linked")
        (tmp_path / "linked/link").unlink()


def test_a_busy_service_keeps_every_prompt_and_trajectories_from_every_day(spool, monkeypatch):
    sampler = Sampler(
        pipeline="", takes_prompt=True, scheduler="", scheduler_config={}, arguments={}
    )
    entry = Entry(Label(MODEL, replace(PROFILE, sampler=sampler), b"", None), *make_logs(1, 0))
    daily, days, uptime = 100, 8, clock._uptime()
    # Room for a quarter of the retention's trajectories.
    bounds = {"max_gib": daily * entry.size / 2**30, "retention_days": 4}
    monkeypatch.setattr(retention, "_chance", random.Random(0))
    kept_each_day = []
    for day in range(days):
        paths = []
        for hour in range(0, 24, 6):
            moment = uptime + (day + hour / 23.9) * DAY
            monkeypatch.setattr(clock, "_uptime", lambda moment=moment: moment)
            busy = Spool(spool.home, **bounds)
            for path in busy.announce(daily // 4):
                busy.add_captured(path, entry, paced=True)
                paths.append(path)
        kept_each_day.append(sum(spool.label(each).profile.has_window for each in paths))
    # Half of the cap is 50. Files of a day ago are counted only at a sweep, so it is a few more.
    assert min(kept_each_day) >= 5
    assert 40 <= sum(kept_each_day[4:]) <= 75
