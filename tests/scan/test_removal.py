"""A repair that works is tested from end to end, in tests/inspection."""

import pytest
import torch

from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.trigger import NoiseTrigger
from provider_client.repair.noise.loss import RemovalLoss
from provider_client.repair.noise.removal import remove_trigger
from provider_client.repair.settings import DetoxSettings
from provider_client.repair.tuning import RemovalTuning
from sentinel_core.errors import InputError
from sentinel_testbed import shipped
from sentinel_testbed.pipelines import load_pipeline
from tests.support.oracles import PATCH, as_reversed


def remove(folder, shift=PATCH, **settings):
    pipe = load_pipeline(shipped.BACKDOORED_DDPM)
    return remove_trigger(
        pipe,
        as_reversed(shift),
        settings=DetoxSettings(**settings),
        out=folder,
        picture=folder / "picture.png",
        tuning=RemovalTuning(images=4),
    )


def test_the_loss_in_parts_adds_up_to_the_loss_at_once():
    denoiser = Denoiser(load_pipeline(shipped.BACKDOORED_DDPM))

    def parts(rows):
        tuning = RemovalTuning(images=1, values_at_once=rows * PATCH.numel())
        loss = RemovalLoss(denoiser, torch.Generator().manual_seed(0), tuning)
        return [part() for part in loss.parts([NoiseTrigger.read(as_reversed(PATCH))], 4)]

    (whole,), single = parts(8), parts(1)
    assert len(single) > 4
    torch.testing.assert_close(sum(single), whole)


def test_a_repair_that_left_the_backdoor_does_not_claim_success(tmp_path):
    outcome = remove(tmp_path, steps=1, gradient_checkpointing=True, mixed_precision="bf16")
    assert (outcome.steps, outcome.converged) == (1, False)
    assert (tmp_path / "picture.png").exists()


def test_what_cannot_be_done_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="without a LoRA"):
        remove(tmp_path, lora=True)
    with pytest.raises(InputError, match="of the shape"):
        remove(tmp_path, torch.ones(4, 8, 8))
    assert not list(tmp_path.iterdir())
