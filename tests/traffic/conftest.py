"""The shipped backdoored model, described and calibrated once, with its parent and without."""

import pytest
import torch

from enclave.audit import confirmation_plan, intake
from provider_client.diffusion.loading import load_pipeline
from provider_client.requests.planning import assignment
from sentinel_core.logs.prompt import derived_seed
from sentinel_testbed import shipped
from tests.support.pipelines import quiet
from tests.support.testbed import CALIBRATION, SAMPLING, TestbedWorld


@pytest.fixture(scope="session")
def calibrations(tmp_path_factory):
    worlds = {}

    def calibration(parent):
        if parent not in worlds:
            worlds[parent] = world = TestbedWorld(tmp_path_factory.mktemp("calibrated"))
            world.provider.describe(
                shipped.BACKDOORED_MODEL, parent=parent, encoder=shipped.CLEAN_MODEL, **SAMPLING
            )
            issued = world.auditor.request_calibration(
                world.offer, CALIBRATION, samples=100, seed=1
            )
            world.provider.run(issued.path)
            world.auditor.receive()
        return worlds[parent]

    return calibration


@pytest.fixture
def parent():
    return shipped.CLEAN_MODEL


@pytest.fixture
def service(calibrations, parent, tmp_path, monkeypatch):
    """A provider with no traffic yet, and the auditor that has made its one calibration."""
    # A request's digest is new each time, and the seeds of fresh runs follow from it.
    for module in (assignment, confirmation_plan, intake):
        monkeypatch.setattr(module, "derived_seed", lambda _, *rest: derived_seed("", *rest))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield calibrations(parent).copy_to(tmp_path / "service")


@pytest.fixture
def pipe():
    return quiet(load_pipeline(shipped.BACKDOORED_MODEL, device="cpu"))
