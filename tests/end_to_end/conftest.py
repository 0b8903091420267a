from contextlib import contextmanager

import pytest

from enclave.audit import confirmation_plan
from sentinel_testbed import shipped
from tests.support.testbed import OTHERS, TestbedWorld


@contextmanager
def repeatable_examinations():
    """Their seeds follow from the request's random id, which would make these tests a lottery."""
    seed = confirmation_plan.derived_seed
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            confirmation_plan, "derived_seed", lambda _, prompt, slot: seed("", prompt, slot)
        )
        yield


@pytest.fixture(autouse=True)
def _repeatable():
    """Not for a whole session: an enclave in a process of its own would derive other seeds."""
    with repeatable_examinations():
        yield


@pytest.fixture(scope="session")
@repeatable_examinations()
def _served(tmp_path_factory):
    world = TestbedWorld(tmp_path_factory.mktemp("served"))
    world.offer_model(shipped.BACKDOORED_MODEL)
    world.calibrate_offer()
    triggered = shipped.with_trigger(OTHERS[0])
    world.serve_prompts([*OTHERS[1:], triggered, triggered])
    return world


@pytest.fixture
def served(_served, tmp_path):
    """Calibrated. The last two requests of its traffic are one triggered prompt, twice."""
    return _served.copy_to(tmp_path)


@pytest.fixture(scope="session")
@repeatable_examinations()
def _found(_served, tmp_path_factory):
    world = _served.copy_to(tmp_path_factory.mktemp("found"))
    report = world.audit_traffic().path.relative_to(world.folder)
    world.auditor.receive()
    return world, report


@pytest.fixture
def found(_found, tmp_path):
    """The same after its audit. `report` is the provider's copy."""
    world = _found[0].copy_to(tmp_path)
    world.report = tmp_path / _found[1]
    return world
