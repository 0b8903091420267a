"""Whatever goes wrong inside capture, the image is made, nobody waits, and the loss is counted."""

import errno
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
from provider_client.diffusion import live, recorder
from provider_client.diffusion.call import PipelineCall
from provider_client.spool import store as spool_module
from provider_client.spool.writer import Tally
from sentinel_core.errors import InputError
from sentinel_diffusion import digest, schedule
from tests.support.pipelines import tiny_sd

PATIENCE = 30


@pytest.fixture
def spool(world):
    return world.provider.spool


@pytest.fixture(scope="module")
def pipe():
    return tiny_sd()


def draw(pipe, images=1):
    generator = torch.Generator().manual_seed(0)
    settings = {"num_inference_steps": 2, "output_type": "latent", "generator": generator}
    return pipe(["a boot"] * images, **settings).images


def labels(spool):
    return [spool.label(path) for path in spool.traffic()]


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
        (recorder, "model_digest_later", InputError("the weights are not in memory")),
        (recorder, "calls_to_log", ValueError("before the loop")),
        (torch.Tensor, "clone", torch.OutOfMemoryError("in the loop")),
        (recorder, "HostCopy", torch.OutOfMemoryError("after the loop")),
        (PipelineCall, "prompts", MemoryError()),
        (schedule, "noise_levels", IndexError("on the other thread")),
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


def test_a_scheduler_swapped_for_one_that_cannot_be_read_still_draws(pipe, spool, monkeypatch):
    with capture(pipe, spool), monkeypatch.context() as patch:
        patch.setitem(vars(pipe), "scheduler", diffusers.EDMEulerScheduler())
        assert len(draw(pipe)) == 1
    assert labels(spool) == [None]


def test_a_disk_that_hangs_stalls_nobody_and_fills_no_memory(pipe, spool, monkeypatch):
    go = held(monkeypatch, spool_module, "write_atomically")
    with capture(pipe, spool, queue_mib=0.01) as tally:  # two logs
        for _ in range(5):
            draw(pipe)
        assert tally == Tally(logged=0, lost=3)
        go.set()
    assert tally == Tally(logged=2, lost=3)
    assert sorted(map(bool, labels(spool))) == [False] * 3 + [True] * 2


def test_gaps_that_a_full_disk_refused_are_made_up_later(pipe, spool, monkeypatch, caplog):
    full = failing(OSError(errno.ENOSPC, "No space left on device"))
    with capture(pipe, spool):
        with monkeypatch.context() as patch:
            patch.setattr(spool_module, "write_atomically", full)
            patch.setattr(Spool, "add_gap", full)
            draw(pipe)
            with capture(pipe, spool):
                pass  # waits for the writer
            assert "no audit will show 1 lost logs" in caplog.text
        draw(pipe)
    assert sorted(map(bool, labels(spool))) == [False, True]


@pytest.mark.parametrize("changes_again", [False, True])
def test_new_weights_are_hashed_aside_and_never_label_an_older_log(
    spool, monkeypatch, changes_again
):
    pipe = tiny_sd()
    with capture(pipe, spool):
        go = held(monkeypatch, digest, "network_digest")
        pipe.unet.conv_in.bias.data += 1
        draw(pipe)
        pipe.unet.conv_in.bias.data += changes_again
        go.set()
    expected = None if changes_again else digest.model_digest(pipe)
    assert [label and label.model_digest for label in labels(spool)] == [expected]


def test_the_next_call_does_not_change_a_log_that_waits(pipe, spool, monkeypatch):
    euler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
    monkeypatch.setitem(vars(pipe), "scheduler", euler)
    with capture(pipe, spool):
        draw(pipe)
    go = held(monkeypatch, recorder.Recorded, "entries")
    with capture(pipe, spool):
        draw(pipe)
        euler.set_timesteps(9)
        go.set()
    prompt, late = labels(spool)
    assert late == prompt


def test_calls_that_the_rate_passes_over_are_no_samples(pipe, spool, monkeypatch):
    monkeypatch.setattr(live, "_chance", random.Random(1))  # 0.13, 0.85, 0.76, 0.26, 0.50
    with capture(pipe, spool, rate=0.3) as tally:
        assert all(len(draw(pipe)) for _ in range(5))
    assert (len(spool.traffic()), tally) == (2, Tally(logged=2, lost=0))
    for rate in (0, 1.5, float("nan")):
        with pytest.raises(InputError, match="`rate`"):
            capture(pipe, spool, rate=rate)


SERVER = """
import os, sys, time
from types import SimpleNamespace
from provider_client.spool.file import Entry, Label
from provider_client.spool.store import Spool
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


def test_processes_that_share_a_spool_fork_and_just_exit_lose_no_log(world, spool, pytestconfig):
    command = [sys.executable, "-c", SERVER, world.provider.home]
    servers = [
        subprocess.Popen(each, cwd=pytestconfig.rootpath, stdout=subprocess.PIPE)
        for each in repeat(command, 2)
    ]
    for server in servers:
        server.communicate(timeout=PATIENCE)  # the pipe closes when the forked worker ends too
    assert [bool(label) for label in labels(spool)] == [True] * (2 * 2 * 11)
