"""Whatever goes wrong inside capture, the image is made, nobody waits, and the loss is counted."""

import errno
import os
import random
import subprocess
import sys
import threading
from itertools import repeat

import diffusers
import numpy as np
import pytest
import torch

from provider_client import Spool, capture
from provider_client.diffusion.recording import live, recorded, recorder
from provider_client.diffusion.recording.call import PipelineCall
from provider_client.models.catalogue import Catalogue
from provider_client.spool import store as spool_module
from provider_client.spool import writer as writer_module
from provider_client.spool.writer import Tally
from sentinel_core.errors import InputError
from sentinel_diffusion import digest, schedule
from tests.support.capturing import ALWAYS, kept, labels, new_spool
from tests.support.pipelines import tiny_sd

PATIENCE = 30


@pytest.fixture
def spool(tmp_path):
    return new_spool(tmp_path / "provider")


@pytest.fixture(scope="module")
def pipe():
    return tiny_sd()


def draw(pipe, images=1):
    generator = torch.Generator().manual_seed(0)
    settings = {"num_inference_steps": 2, "output_type": "latent", "generator": generator}
    return pipe(["a boot"] * images, **settings).images


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def held(monkeypatch, owner, name):
    """Makes a function wait for the event."""
    go, original = threading.Event(), getattr(owner, name)

    def waiting(*args, **kwargs):
        assert go.wait(PATIENCE)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, waiting)
    return go


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (Catalogue, "remember", InputError("the weights are not in memory")),
        (PipelineCall, "prompts", MemoryError()),
        (spool_module, "write_atomically", OSError(errno.ENOSPC, "No space left on device")),
    ],
)
def test_a_failure_costs_no_image_and_leaves_a_gap_for_each(
    pipe, spool, monkeypatch, caplog, owner, name, error
):
    plain = draw(pipe, 2)
    monkeypatch.setattr(owner, name, failing(error))
    with capture(pipe, spool) as tally:
        assert np.array_equal(draw(pipe, 2), plain)
    assert (labels(spool), tally) == ([None, None], Tally(logged=0, lost=2))
    assert (str(error) or "MemoryError") in caplog.text


@pytest.mark.parametrize(
    ("owner", "name", "error"),
    [
        (recorder, "calls_to_log", ValueError("before the loop")),
        (torch.Tensor, "clone", torch.OutOfMemoryError("in the loop")),
        (recorded, "HostCopy", torch.OutOfMemoryError("after the loop")),
        (schedule, "noise_levels", IndexError("on the other thread")),
    ],
)
def test_a_failure_with_the_tensors_leaves_the_prompts(
    pipe, spool, monkeypatch, owner, name, error
):
    plain = draw(pipe, 2)
    with capture(pipe, spool) as tally, monkeypatch.context() as patch:
        patch.setattr(owner, name, failing(error))
        assert np.array_equal(draw(pipe, 2), plain)
        with capture(pipe, spool):
            pass  # waits for the writer
    assert (kept(spool), tally) == ([("a boot", False)] * 2, Tally(logged=2, lost=0))


def test_a_scheduler_swapped_for_one_that_cannot_be_read_leaves_prompts(pipe, spool, monkeypatch):
    with capture(pipe, spool), monkeypatch.context() as patch:
        patch.setitem(vars(pipe), "scheduler", diffusers.EDMEulerScheduler())
        assert len(draw(pipe, 2)) == 2
    assert kept(spool) == [("a boot", False)] * 2


@pytest.mark.parametrize(("room", "rest"), [(2**20, ("a boot", False)), (0, None)])
def test_a_disk_that_hangs_stalls_nobody_and_fills_no_memory(pipe, spool, monkeypatch, room, rest):
    go = held(monkeypatch, spool_module, "write_atomically")
    monkeypatch.setattr(writer_module, "_PROMPT_ROOM", room)
    with capture(pipe, spool, queue_mib=0.001):
        for _ in range(4):
            draw(pipe)
        go.set()
    assert kept(spool) == [("a boot", True), rest, rest, rest]


def test_what_a_read_only_disk_refused_is_made_up_later(pipe, spool, monkeypatch):
    refusing = failing(OSError(errno.EROFS, "Read-only file system"))
    with capture(pipe, spool):
        with monkeypatch.context() as patch:
            patch.setattr(spool_module, "write_atomically", refusing)
            patch.setattr(Spool, "add_gap", refusing)
            patch.setattr(os, "write", refusing)
            draw(pipe)
            with capture(pipe, spool):
                pass  # waits for the writer
            assert not spool.traffic()
        draw(pipe)
    assert kept(spool) == [None, ("a boot", True)]


def test_a_spool_that_could_show_nothing_is_refused_on_entry(pipe, spool):
    (spool.folder / "journal").rmdir()
    (spool.folder / "journal").touch()
    with pytest.raises(InputError, match="cannot write to"), capture(pipe, spool):
        pass


def test_new_weights_never_label_an_older_log(spool, monkeypatch):
    pipe = tiny_sd()
    with capture(pipe, spool):
        go = held(monkeypatch, recorded.Recorded, "entries")
        pipe.unet.conv_in.bias.data += 1
        draw(pipe)
        pipe.unet.conv_in.bias.data += 1
        draw(pipe)
        go.set()
    older, newer = (label and label.model_digest for label in labels(spool))
    assert older != newer == digest.model_digest(pipe)


def test_the_next_call_does_not_change_a_log_that_waits(pipe, spool, monkeypatch):
    euler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
    monkeypatch.setitem(vars(pipe), "scheduler", euler)
    with capture(pipe, spool):
        draw(pipe)
    go = held(monkeypatch, recorded.Recorded, "entries")
    with capture(pipe, spool):
        draw(pipe)
        euler.set_timesteps(9)
        go.set()
    prompt, late = labels(spool)
    assert late == prompt


def test_calls_that_the_rate_passes_over_are_served_but_no_samples(pipe, spool, monkeypatch):
    monkeypatch.setattr(live, "_chance", random.Random(1))  # 0.13, 0.85, 0.76, 0.26, 0.50
    with capture(pipe, spool, rate=0.3) as tally:
        assert all(len(draw(pipe)) for _ in range(5))
    assert (len(spool.traffic()), tally) == (2, Tally(logged=2, lost=0))
    activity = spool.activity(ALWAYS)
    assert (activity.served, activity.logged, activity.rate) == (5, 2, 0.3)
    for rate in (0, 1.5, float("nan")):
        with pytest.raises(InputError, match="`rate`"):
            capture(pipe, spool, rate=rate)


def test_a_share_of_trajectories_keeps_every_prompt(pipe, spool, monkeypatch):
    monkeypatch.setattr(live, "_chance", random.Random(1))  # every other: 0.85, 0.26, 0.45
    with capture(pipe, spool, trajectories=0.3):
        assert all(len(draw(pipe, 2)) for _ in range(3))
    assert kept(spool) == [("a boot", each) for each in (False, False, True, True, False, False)]
    activity = spool.activity(ALWAYS)
    assert (activity.served, activity.logged, activity.trajectories) == (6, 6, 2)


SERVER = """
import os, sys, time
from types import SimpleNamespace
from provider_client.spool.file import Entry, Label
from provider_client.spool.store import Spool
from provider_client.spool import writer as writer_module
from provider_client.spool.writer import SpoolWriter
from tests.support.logs import PROFILE, make_logs

def slowly():
    time.sleep(0.02)
    return [Entry(Label("0" * 64, PROFILE, b"", None), log) for log in make_logs(2, 0)]

writer = SpoolWriter(Spool(sys.argv[1]), 100)
batch = SimpleNamespace(images=2, size=1, entries=slowly)
writer.put(batch)
os.fork()
for _ in range(5):
    writer.put(batch)
"""


def test_processes_that_share_a_spool_fork_and_just_exit_lose_no_log(spool, pytestconfig):
    command = [sys.executable, "-c", SERVER, spool.home]
    servers = [
        subprocess.Popen(each, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE)
        for each in repeat(command, 2)
    ]
    for server in servers:
        server.communicate(timeout=PATIENCE)  # the pipe closes when the forked worker ends too
    assert [bool(label) for label in labels(spool)] == [True] * (2 * 2 * 11)
