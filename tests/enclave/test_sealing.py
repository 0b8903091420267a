import shutil

import pytest

from enclave.runtime import native
from provider_client.ledger import ProviderLedger
from provider_client.requests.planning.blocks import Planner
from sentinel_core.errors import DamagedFileError, RefusedError


def sealed_file(world):
    (path,) = (world.state / "sealed").glob("*/*")
    return path


def wanted(world):
    return [each for reply in world.wire.received for each in reply.ready.wanted]


def audit(world):
    world.wire.received.clear()
    return world.provider.submit(world.challenge()).verified.audit


def test_a_restart_keeps_the_baseline(calibrated):
    calibrated.restart_enclave()
    assert audit(calibrated).verdict == "clean"
    assert not wanted(calibrated)


def test_a_lost_baseline_comes_back_from_the_provider(calibrated):
    shutil.rmtree(calibrated.state)
    calibrated.restart_enclave()
    assert audit(calibrated).verdict == "clean"
    assert [each.damaged for each in wanted(calibrated)] == [False]
    audit(calibrated)
    assert not wanted(calibrated)


def test_an_upgrade_recovers_the_baseline_and_keeps_waiting_reports(calibrated, monkeypatch):
    audit(calibrated)
    monkeypatch.setattr(native, "source_measurement", lambda _: "b" * 64)
    calibrated.restart_enclave()
    assert audit(calibrated).verdict == "clean"
    assert [each.damaged for each in wanted(calibrated)] == [False]
    assert len(calibrated.auditor.receive().reports) == 2


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1] + b"!" + data[-1:]])
def test_a_corrupt_sealed_file_is_not_mistaken_for_a_first_start(calibrated, damage, caplog):
    path = sealed_file(calibrated)
    path.write_bytes(damage(path.read_bytes()))
    assert audit(calibrated).verdict == "clean"
    assert [each.damaged for each in wanted(calibrated)] == [True]
    told = {record.name for record in caplog.records if "is corrupt" in record.getMessage()}
    assert told == {"enclave", "provider_client"}


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"")])
def test_a_corrupt_sealing_key_stops_the_start_and_is_not_replaced(calibrated, damage):
    before = sealed_file(calibrated).read_bytes()
    damage(calibrated.state / "sealed" / "simulated.key")
    with pytest.raises(DamagedFileError, match=r"sealing key .* missing or corrupt"):
        calibrated.restart_enclave()
    assert sealed_file(calibrated).read_bytes() == before


def unchecked_slots(planner):
    return [planner._slot(target, ()) for target in planner._request.targets]


def test_a_provider_cannot_supply_a_baseline_of_its_own_making(calibrated, monkeypatch):
    sealed_file(calibrated).unlink()
    genuine = ProviderLedger.recovery_copy
    monkeypatch.setattr(ProviderLedger, "recovery_copy", lambda *args: genuine(*args)[:-1] + b"\0")
    # An honest client would notice it first.
    monkeypatch.setattr(Planner, "_pinned", property(unchecked_slots))
    with pytest.raises(RefusedError, match="hash differs"):
        audit(calibrated)
    assert not list((calibrated.state / "sealed").glob("*/*"))
