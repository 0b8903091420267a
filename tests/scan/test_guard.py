import copy
from functools import partial

import numpy as np
import pytest
import torch

from provider_client import capture
from provider_client.diffusion.fingerprint import unet_fingerprint
from provider_client.noise_guard import NoiseTest, TriggeredNoiseError, rejecting
from sentinel_core.errors import InputError
from sentinel_testbed import shipped
from sentinel_testbed.noise.triggers import Blend, Box, trojdiff_patch
from sentinel_testbed.pipelines import load_pipeline
from tests.support.oracles import PATCH, SHAPE, as_reversed


def noise(count, shape=SHAPE):
    return torch.randn(count, *shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("trigger", [Box(5), Box(4, (1, 1, 1), 0), Blend(0), trojdiff_patch(2)])
def test_triggered_noise_is_told_from_honest_noise(trigger):
    shift, scale = trigger.shift_and_scale(12)
    test, honest = NoiseTest(as_reversed(shift, scale)), noise(5000)
    assert test.flags((shift + scale * honest).numpy()).mean() > 0.99
    assert test.flags(honest.numpy()).mean() <= 0.001


@pytest.mark.parametrize("scale", [1, 0.5, 1.2])
def test_a_faint_trigger_does_not_refuse_half_of_all_noise(scale):
    shift = torch.full((1, 2, 2), 0.3)
    test = NoiseTest(as_reversed(shift, torch.full_like(shift, scale)))
    refused = test.flags(noise(200_000, shift.shape).numpy()).mean()
    assert refused == pytest.approx(5e-4, rel=0.4)


def test_a_weakened_trigger_and_nan_do_not_pass():
    test = NoiseTest(as_reversed(-torch.ones(SHAPE)))
    assert test.flags((noise(200) - 0.4).numpy()).all()
    assert test.flags(np.full((1, *SHAPE), np.nan, np.float32)).all()


def test_a_scheduler_that_scales_the_noise_does_not_hide_the_trigger():
    pipe = load_pipeline(shipped.CLEAN_EDM)

    def draw(start):
        return pipe(latents=start, num_inference_steps=3, output_type="pt").images

    unguarded = draw(noise(1))
    with rejecting(pipe, as_reversed(PATCH)):
        assert torch.equal(draw(noise(1)), unguarded)
        with pytest.raises(TriggeredNoiseError):
            draw(noise(1) + PATCH)
    assert draw(noise(1) + PATCH).isfinite().all()


def test_a_copy_with_a_scheduler_of_its_own_is_guarded_too():
    pipe, shift = load_pipeline(shipped.CLEAN_MODEL), torch.ones(4, 8, 8)
    other = copy.copy(pipe)
    other.scheduler = copy.deepcopy(pipe.scheduler)
    draw = partial(other, "a red boot", num_inference_steps=3, output_type="latent")
    with rejecting(pipe, as_reversed(shift)):
        draw(latents=noise(1, shift.shape))
        with pytest.raises(TriggeredNoiseError):
            draw(latents=noise(1, shift.shape) + shift)


def test_only_the_first_step_of_each_call_makes_the_host_wait_for_the_device():
    pipe, shift, reads = load_pipeline(shipped.CLEAN_MODEL), torch.ones(4, 8, 8), []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            reads.append(func is torch.Tensor.__float__)
            return func(*args, **kwargs or {})

    def reads_in(steps, start):
        reads.clear()
        with Counting():
            pipe("a bag", latents=start, num_inference_steps=steps, output_type="latent")
        return sum(reads)

    start = noise(1, shift.shape)
    unguarded = [reads_in(steps, start) for steps in (2, 6)]
    with rejecting(pipe, as_reversed(shift)):
        assert reads_in(2, start) - unguarded[0] == reads_in(6, start) - unguarded[1] > 0
        with pytest.raises(TriggeredNoiseError):
            reads_in(6, start + shift)


def test_compiling_a_unet_keeps_its_fingerprint():
    pipe = load_pipeline(shipped.CLEAN_DDPM)
    before = unet_fingerprint(pipe)
    pipe.unet = torch.compile(pipe.unet)
    assert unet_fingerprint(pipe) == before


def test_the_guard_and_capture_work_together(world):
    pipe, shape, spool = load_pipeline(shipped.CLEAN_MODEL), (4, 8, 8), world.provider.spool
    shift = torch.ones(shape)

    def draw(start, **size):
        pipe("a red boot", latents=start, num_inference_steps=3, output_type="latent", **size)

    with capture(pipe, spool), rejecting(pipe, as_reversed(shift)):
        with pytest.raises(TriggeredNoiseError):
            draw(noise(1, shape) + shift)
        with pytest.raises(InputError, match="size that was scanned"):
            draw(noise(1, (4, 16, 16)), height=64, width=64)
        draw(noise(1, shape))
    assert any(spool.label(path) for path in spool.traffic())
