from contextlib import closing, contextmanager

import pytest

from sentinel_core.verify.policy import Policy
from sentinel_host.process import EnclaveProcess
from tests.support.sgx_host import Device
from tests.support.sgx_quotes import Vendor


@pytest.fixture
def vendor(monkeypatch):
    vendor = Vendor()
    vendor.take_intels_place(monkeypatch)
    # The tests' PCCS is on this machine.
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return vendor


@pytest.fixture
def device(tmp_path, vendor):
    with closing(Device(tmp_path / "attestation", vendor.quote)) as device:
        yield device


@pytest.fixture
def pin(world):
    """Gives both parties a policy with these rules for evidence."""

    def write_policies(*measurements, **rules):
        for role, other in [("provider", world.cards[1:]), ("auditor", world.cards[:1])]:
            home = world.folder / role
            Policy.create(home, other, measurements=measurements, overwrite=True, **rules)

    return write_policies


@pytest.fixture
def state(tmp_path):
    return tmp_path / "appliance"


@pytest.fixture
def running(world, state):
    """Starts an enclave process, connects both parties to it, and gives the lines that it logs."""

    @contextmanager
    def run(image, collateral=None, listen="127.0.0.1:0"):
        lines = []
        with EnclaveProcess(
            state=state,
            listen=listen,
            admitted=world.cards,
            log=lines.append,
            image=image,
            collateral=collateral,
        ) as process:
            world.connect(process.started.address)
            yield lines
        assert process.wait() == 0

    return run
