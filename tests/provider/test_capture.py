import contextlib
import copy
from concurrent.futures import ThreadPoolExecutor

import diffusers
import numpy as np
import pytest
import torch
from peft import LoraConfig

from provider_client import capture
from sentinel_core.errors import InputError
from sentinel_core.logs.prompt import other_inputs, prompt_texts
from sentinel_diffusion.digest import model_digest
from tests.support.capturing import draw, entries, new_spool
from tests.support.pipelines import tiny_ddpm, tiny_flux, tiny_sd, tiny_sd3, tiny_sdxl

SCHEDULERS = {
    "ddpm": (diffusers.DDPMScheduler, {}),
    "ddim": (diffusers.DDIMScheduler, {}),
    "euler": (diffusers.EulerDiscreteScheduler, {}),
    "euler ancestral": (diffusers.EulerAncestralDiscreteScheduler, {}),
    "dpm-solver": (diffusers.DPMSolverMultistepScheduler, {}),
    "dpm-solver karras": (diffusers.DPMSolverMultistepScheduler, {"use_karras_sigmas": True}),
    "pndm": (diffusers.PNDMScheduler, {"skip_prk_steps": True}),
    "heun": (diffusers.HeunDiscreteScheduler, {}),
}


@pytest.fixture
def spool(tmp_path):
    return new_spool(tmp_path / "provider")


@pytest.fixture
def pipe():
    return tiny_sd()


def use(pipe, name):
    kind, settings = SCHEDULERS[name]
    pipe.scheduler = kind.from_config(pipe.scheduler.config, **settings)


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_images_stay_bit_identical_under_every_scheduler(pipe, spool, scheduler):
    use(pipe, scheduler)
    plain = draw(pipe, "a red boot", eta=0.5)
    with capture(pipe, spool):
        assert np.array_equal(draw(pipe, "a red boot", eta=0.5), plain)
    (entry,) = entries(spool)
    assert entry.label.profile.timestep[-2] >= 400 > entry.label.profile.timestep[-1]


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_alpha_and_sigma_describe_the_sample(pipe, spool, scheduler, monkeypatch):
    """With a denoiser that is exact for a known image, every call must point at that image."""
    use(pipe, scheduler)
    image = torch.linspace(-0.5, 0.5, 256).reshape(1, 4, 8, 8)
    kept = pipe.scheduler.alphas_cumprod.numpy()

    def exact(scaled, timestep, **_):
        if scheduler.endswith("karras"):
            level = float(pipe.scheduler.sigmas[pipe.scheduler.step_index or 0])
        else:
            level = np.interp(float(timestep), np.arange(1000), np.sqrt((1 - kept) / kept))
        alpha = 1 / float(np.hypot(level, 1))
        return ((scaled - alpha * image) / (float(level) * alpha),)

    monkeypatch.setattr(pipe.unet, "forward", exact)
    with capture(pipe, spool):
        draw(pipe, "a boot", num_inference_steps=10)
    ((label, log),) = [(entry.label, entry.log) for entry in entries(spool)]
    alpha, sigma = (
        np.reshape(v, (-1, 1, 1, 1)) for v in (label.profile.alpha, label.profile.sigma)
    )
    assert np.abs((log.sample - sigma * log.prediction) / alpha - image.numpy()).max() < 0.01


@pytest.mark.parametrize(
    ("make", "prediction_type", "shape"),
    [
        (lambda: tiny_sd("v_prediction"), "v_prediction", (4, 8, 8)),
        (tiny_sdxl, "epsilon", (4, 8, 8)),
        (tiny_sd3, "flow", (4, 8, 8)),
        (tiny_flux, "flow", (16, 16)),
        (tiny_ddpm, "epsilon", (3, 8, 8)),
        (lambda: tiny_ddpm(learned_variance=True), "epsilon", (3, 8, 8)),
    ],
    ids=["sd v", "sdxl", "sd3", "flux", "ddpm", "learned variance"],
)
def test_every_family_is_captured_unchanged(spool, make, prediction_type, shape):
    pipe = make()
    prompt = () if isinstance(pipe, diffusers.DDPMPipeline) else ("a red boot",)
    plain = draw(pipe, *prompt)
    with capture(pipe, spool):
        assert np.array_equal(draw(pipe, *prompt), plain)
    (entry,) = entries(spool)
    profile = entry.label.profile
    assert (profile.prediction_type, profile.shape) == (prediction_type, shape)
    if prediction_type == "flow":
        step = (profile.sigma[1] - profile.sigma[0]) * entry.log.prediction[0]
        assert np.allclose(entry.log.sample[1] - entry.log.sample[0], step, atol=1e-4)


def test_the_log_holds_the_guided_prediction(pipe, spool):
    raw = []
    pipe.unet.register_forward_hook(lambda _, __, output: raw.append(output[0]))
    with capture(pipe, spool):
        draw(pipe, "a boot", guidance_scale=4)
    unconditional, conditional = raw[1]
    guided = unconditional + 4 * (conditional - unconditional)
    assert np.array_equal(entries(spool)[0].log.prediction[1], guided.numpy())


def test_each_image_of_a_batch_keeps_its_own_prompt_and_seed(pipe, spool):
    generators = [torch.Generator().manual_seed(seed) for seed in range(4)]
    with capture(pipe, spool):
        draw(
            pipe,
            ["one\u200b ", "two"],
            negative_prompt=["", "blurry"],
            num_images_per_prompt=2,
            generator=generators,
        )
        draw(pipe, "two", negative_prompt="blurry", seed=3)
    *batch, alone = entries(spool)
    first = {"prompt": "one\u200b ", "negative_prompt": ""}
    second = {"prompt": "two", "negative_prompt": "blurry"}
    assert [prompt_texts(each.label.prompt) for each in batch] == [first, first, second, second]
    assert [each.label.seed for each in batch] == [0, 1, 2, 3]
    assert np.allclose(batch[3].log.prediction, alone.log.prediction, atol=1e-3)
    assert batch[3].label.profile.id == alone.label.profile.id


def test_embeddings_of_the_negative_prompt_alone_are_named_as_not_covered(pipe, spool):
    negative, _ = pipe.encode_prompt("blurry", "cpu", 1, False)
    with capture(pipe, spool):
        draw(pipe, "a boot", negative_prompt_embeds=negative)
    assert other_inputs(entries(spool)[0].label.prompt) == ["negative_prompt_embeds"]


def test_a_padded_prompt_keeps_its_trigger(pipe, spool):
    with capture(pipe, spool):
        draw(pipe, "a boot" + " " * 70_000 + "trigger " + "pad " * 5_000)
    assert prompt_texts(entries(spool)[0].label.prompt)["prompt"].startswith("a boot trigger pad")


def test_one_prompt_on_different_images_is_no_repeat(spool):
    pipe, images = tiny_sd(kind=diffusers.StableDiffusionImg2ImgPipeline), torch.rand(2, 3, 16, 16)
    with capture(pipe, spool):
        draw(pipe, ["enhance"] * 3, image=images[[0, 1, 0]])
    first, second, third = (entry.label.prompt for entry in entries(spool))
    assert first == third != second


def test_only_settings_that_move_the_statistics_change_the_profile(pipe, spool):
    same = [{}, {"guidance_scale": 3.0}, {"height": 16, "width": 16}, {"output_type": "pil"}]
    other = [
        {"guidance_scale": 4},
        {"num_inference_steps": 6},
        {"guidance_rescale": 0.5},
        {"height": 16, "width": 32},
        {"eta": 1.0},
    ]
    with capture(pipe, spool):
        for settings in same + other:
            draw(pipe, "a boot", **{"guidance_scale": 3} | settings)
        use(pipe, "ddpm")
        draw(pipe, "a boot", guidance_scale=3)
    ids = [entry.label.profile.id for entry in entries(spool)]
    assert len(set(ids[: len(same)])) == 1
    assert len(set(ids)) == len(other) + 2


@pytest.mark.parametrize(("strength", "timesteps"), [(0.7, (601, 501, 401, 301)), (0.3, ())])
def test_img2img_logs_the_steps_that_ran(spool, strength, timesteps):
    pipe = tiny_sd(kind=diffusers.StableDiffusionImg2ImgPipeline)
    with capture(pipe, spool):
        draw(pipe, "a", image=torch.rand(1, 3, 16, 16), strength=strength, num_inference_steps=10)
    (entry,) = entries(spool)
    assert entry.label.profile.timestep == timesteps
    assert not entry.label.profile.follows_from_prompt
    assert other_inputs(entry.label.prompt) == ["image"]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_is_stored_as_it_is(pipe, spool, dtype):
    with capture(pipe.to(getattr(torch, dtype)), spool):
        draw(pipe, "a boot", output_type="latent", num_inference_steps=2)
    assert entries(spool)[0].log.prediction.dtype.name == dtype


def test_a_threaded_server_does_not_mix_its_requests(pipe, spool):
    def serve(number):
        own = copy.copy(pipe)
        own.scheduler = copy.deepcopy(pipe.scheduler)
        with capture(own, spool) if number % 2 else contextlib.nullcontext():
            draw(own, f"request {number}", seed=number)

    with capture(pipe, spool):
        for number in range(6):
            draw(pipe, f"request {number}", seed=number)
        with ThreadPoolExecutor(3) as pool:
            list(pool.map(serve, range(6)))
    found = entries(spool)
    assert len(found) == 12
    for entry in found[6:]:
        alone = found[entry.label.seed]
        assert entry.label.prompt == alone.label.prompt
        assert np.allclose(entry.log.prediction, alone.log.prediction, atol=1e-4)


def test_the_pipeline_is_left_as_it_was_even_after_an_error(pipe, spool):
    before = set(vars(pipe))
    with pytest.raises(ValueError, match="prompt"), capture(pipe, spool):
        pipe(prompt=7)
    assert (type(pipe), type(pipe.scheduler)) == (
        diffusers.StableDiffusionPipeline,
        diffusers.DDIMScheduler,
    )
    assert set(vars(pipe)) == before
    draw(pipe, "a boot")
    assert not spool.traffic()


def test_a_scheduler_that_cannot_be_read_is_refused_at_once(pipe, spool):
    pipe.scheduler = diffusers.EDMEulerScheduler()
    with pytest.raises(InputError, match="EDMEulerScheduler"), capture(pipe, spool):
        pass


def test_the_digest_follows_the_weights_and_not_their_location(pipe, tmp_path):
    digest = model_digest(pipe)
    draw(pipe, "a boot")
    use(pipe, "euler")
    pipe.save_pretrained(tmp_path / "copy")
    assert model_digest(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "copy")) == digest

    def change_one_value():
        with torch.no_grad():
            pipe.unet.conv_in.weight[1, 1, 1, 1] += 1

    changes = [
        change_one_value,
        lambda: pipe.text_encoder.final_layer_norm.weight.data.add_(0.1),
        lambda: pipe.tokenizer.add_tokens(["<sks>"]),
        lambda: pipe.unet.add_adapter(LoraConfig(r=2, target_modules=["to_q"])),
    ]
    seen = {digest}
    for change in changes:
        change()
        seen.add(model_digest(pipe))
    assert len(seen) == len(changes) + 1
