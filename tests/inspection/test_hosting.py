"""What an inspection may take of the enclave: threads, memory and time."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.modules.module import register_module_forward_pre_hook

from enclave.server import start_server
from sentinel_core.errors import RefusedError
from sentinel_testbed import shipped
from sentinel_testbed.pipelines import load_pipeline
from tests.support.inspection import InspectionWorld


@pytest.fixture
def world(tmp_path):
    world = InspectionWorld(tmp_path)
    world.offer_and_calibrate(load_pipeline(shipped.CLEAN_DDPM), num_inference_steps=4)
    return world


def test_the_upload_ends_before_the_work_starts_and_one_thread_does_all_work(world):
    report, uploading, seen = world.audit(None, samples=3), threading.Event(), set()

    def watched(frames):
        for frame in frames:
            yield frame
            if frame.HasField("chunk"):
                uploading.set()
        uploading.clear()

    world.inspection_wire.to_enclave = watched
    with register_module_forward_pre_hook(
        lambda *_: seen.add((threading.current_thread(), uploading.is_set()))
    ):
        for _ in range(2):
            with ThreadPoolExecutor(1) as caller:
                caller.submit(world.replay, report).result()
    assert [during_upload for _, during_upload in seen] == [False]


def test_weights_or_logs_that_would_not_fit_the_build_are_refused(world, monkeypatch):
    report = world.audit(None, samples=3)
    weights = sum(each.nbytes for each in world.model.unet.state_dict().values())
    for room, what in [
        (weights - 1, "the weights take"),
        (weights + 1, "logs to replay take more"),
    ]:
        monkeypatch.setattr("inspection_enclave.handler.room_in_bytes", lambda room=room: room)
        with pytest.raises(RefusedError, match=what):
            world.replay(report)


@pytest.mark.parametrize("check", ["scan", "replay"])
def test_an_inspection_ends_at_the_time_limit_and_frees_the_enclave(world, monkeypatch, check):
    report, clock = world.audit(None, samples=3), Clock()
    monkeypatch.setattr("enclave.admission.time", clock)
    enclave = world.inspection_wire.enclave
    server, address = start_server(enclave, "127.0.0.1:0", exchanges=1, time_limit_seconds=3600)
    world.connect(world.wire, address)
    try:
        request = world.auditor.request_inspection(
            world.offer, report if check == "replay" else None, scan=check == "scan"
        )
        with (
            register_module_forward_pre_hook(clock.pass_a_minute),
            pytest.raises(RefusedError, match="time limit of 1 hours"),
        ):
            world.provider.run(request.path, world.model)
        assert clock.now < 2 * 3600
        assert world.replay(report).verified.inspection.verdict == "clean"
    finally:
        server.stop(0).wait()


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def pass_a_minute(self, layer, _):
        self.now += 60 * isinstance(layer, torch.nn.Conv2d)
