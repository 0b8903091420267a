"""The inspection enclave, built and run for real. That takes a few minutes."""

import shutil

import pytest

from sentinel_host.process import EnclaveProcess, prepare_image
from sentinel_testbed import shipped
from tests.models.samples import write_lora
from tests.support import pipelines
from tests.support.inspection import InspectionWorld

pytestmark = pytest.mark.skipif(
    not shutil.which("gramine-direct"), reason="Gramine is not on PATH: no gramine-direct"
)


def test_it_scans_and_replays(tmp_path):
    image = prepare_image("gramine-direct", tmp_path / "build", inspection=True)
    world, lines = InspectionWorld(tmp_path / "world"), []
    with EnclaveProcess(
        state=tmp_path / "state",
        listen="127.0.0.1:0",
        admitted=world.cards,
        log=lines.append,
        image=image,
        inspection=True,
    ) as process:
        world.connect(world.wire, process.started.address)
        world.offer_and_calibrate(
            shipped.BACKDOORED_MODEL, "tiles", shipped.CLEAN_MODEL, num_inference_steps=8
        )
        replayed = world.replay(world.audit(["a red boot", "a bag"])).verified
        world.model = pipelines.tiny_sd()
        write_lora(world.model, tmp_path / "lora.safetensors")
        world.model.load_lora_weights(tmp_path / "lora.safetensors")
        world.offer_and_calibrate(world.model, None, num_inference_steps=4)
        probed = world.replay(world.audit(["a bag"])).verified
        world.provider.describe(shipped.BACKDOORED_DDPM, num_inference_steps=4)
        scanned = world.provider.run(world.auditor.request_inspection(world.offer).path).verified
    assert replayed.inspection.replayed.matched == 2, lines
    assert probed.inspection.verdict == "clean", lines
    assert scanned.inspection.reason == "noise_trigger"
    assert scanned.report.measurement == image.measurement


def test_a_rebuild_elsewhere_has_the_same_mrenclave(sentinel, tmp_path):
    measurements = set()
    for out in (tmp_path / "build", tmp_path / "another place" / "build"):
        code, built = sentinel("enclave", "build", "--inspection", "--out", out)
        assert code == 0
        measurements.add(built["measurement"])
        shutil.rmtree(out)
    assert len(measurements) == 1
