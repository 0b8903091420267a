"""From an inspection that finds a trigger in the starting noise to the one that closes it."""

import base64

import pytest
from msgspec.structs import replace

from provider_client import detox_model, guard, locate_triggers
from provider_client.diffusion.loading import load_pipeline
from sentinel_core.errors import ConsentError, InputError
from sentinel_testbed import shipped
from sentinel_testbed.noise.suites import SHIPPED_ATTACK
from sentinel_testbed.noise.truth import attack_success
from tests.support.inspection import InspectionWorld


def inspected(folder, model):
    world = InspectionWorld(folder)
    world.provider.describe(model, num_inference_steps=4)
    return world, world.provider.run(world.auditor.request_inspection(world.offer).path)


def test_a_noise_trigger_is_found_guarded_against_repaired_and_closed(tmp_path):
    world, answer = inspected(tmp_path, shipped.BACKDOORED_DDPM)
    ((report, verified),) = world.auditor.receive().reports.items()
    assert (verified.inspection.verdict, verified.inspection.reason) == ("suspect", "noise_trigger")

    # The trigger is the provider's alone, and no weight is anywhere in the clear.
    trigger = world.provider.ledger.trigger(verified.report.model_digest)
    assert answer.trigger_picture.read_bytes() == trigger.picture
    assert answer.trigger_picture.stat().st_mode & 0o077 == 0
    pipe = load_pipeline(str(shipped.BACKDOORED_DDPM))
    frames = world.inspection_wire.sent + world.inspection_wire.received
    seen = [frame.SerializeToString() for frame in frames] + [verified.bundle.report.payload]
    seen += [path.read_bytes() for path in (tmp_path / "inspection").rglob("*") if path.is_file()]
    for secret in (trigger.shift[:48], pipe.unet.conv_in.weight.detach().numpy().tobytes()[:48]):
        assert not any(secret in data or base64.b64encode(secret) in data for data in seen)

    with guard(pipe, world.provider) as active:
        assert active
    with pytest.raises(InputError, match="in the starting noise"):
        locate_triggers(world.provider, report)

    ending = detox_model(world.provider, report)
    repaired = load_pipeline(ending.model)
    assert attack_success(repaired, SHIPPED_ATTACK, 20, 0) == 0
    with guard(repaired, world.provider) as active:
        assert not active

    offer = world.auditor.open_offer(ending.offer)
    smaller = tuple(replace(each, shape=(3, 4, 4)) for each in offer.profiles)
    decoy = world.provider.publish(replace(offer, profiles=smaller), tmp_path / "decoy.json")
    with pytest.raises(InputError, match="lacks the report's profile"):
        world.auditor.request_reaudit(decoy, report)
    world.provider.run(world.auditor.request_reaudit(ending.offer, report).path)
    world.auditor.receive()
    assert [each.state for each in world.auditor.status()] == ["closed", "clean"]


def test_a_clean_model_that_cannot_be_captured_is_still_inspected(tmp_path):
    world, answer = inspected(tmp_path, shipped.CLEAN_EDM)
    assert (answer.verified.inspection.verdict, answer.trigger_picture) == ("clean", None)
    with pytest.raises(InputError, match="fewer than two logged steps"):
        world.auditor.request_calibration(world.offer)
    with pytest.raises(InputError, match="holds no finding"):
        detox_model(world.provider, answer.path)

    world.edit_policy("provider", "max_repeats = 3", "max_repeats = 1")
    with pytest.raises(ConsentError, match="scanned 2 times"):
        world.provider.run(world.auditor.request_inspection(world.offer).path)
