"""A repair that works is tested from end to end, in tests/inspection."""

import pytest
import torch

from provider_client.repair.noise import loss
from provider_client.repair.noise.removal import remove_trigger
from provider_client.repair.settings import DetoxSettings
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
    )


def test_a_repair_that_left_the_backdoor_does_not_claim_success(tmp_path, monkeypatch):
    monkeypatch.setattr(loss, "_IMAGES", 4)
    outcome = remove(tmp_path, steps=1, gradient_checkpointing=True, mixed_precision="bf16")
    assert (outcome.steps, outcome.converged) == (1, False)
    assert (tmp_path / "picture.png").exists()


def test_what_cannot_be_done_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match="without a LoRA"):
        remove(tmp_path, lora=True)
    with pytest.raises(InputError, match="of the shape"):
        remove(tmp_path, torch.ones(4, 8, 8))
    assert not list(tmp_path.iterdir())
