"""However a server uses its denoiser, each image leaves its prompt or counts as unchecked."""

import copy

import diffusers
import numpy as np
import pytest
import torch
from peft import LoraConfig

from provider_client.diffusion.embeddings import embedding_loader
from provider_client.diffusion.model import Model
from provider_client.spool.writer import Tally, attach_text, capture
from sentinel_core.documents.request import Trial
from sentinel_core.errors import InputError
from sentinel_core.logs.prompt import Run, other_inputs, prompt_texts, rerun_prompt
from tests.support import pipelines
from tests.support.capturing import draw, entries, kept, labels, new_spool
from tests.support.pipelines import quiet, tiny_flux, tiny_sd, tiny_sd3, tiny_sdxl

PICTURE = torch.linspace(0, 1, 768).reshape(1, 3, 16, 16)
MASK = torch.ones(1, 1, 16, 16)


@pytest.fixture
def spool(tmp_path):
    return new_spool(tmp_path / "provider")


@pytest.fixture
def pipe():
    return tiny_sd()


def stopping(last, error=None):
    def callback(pipe, step, timestep, tensors):
        if error and step == last:
            raise error
        pipe._interrupt = step >= last
        return tensors

    return {"callback_on_step_end": callback}


def test_a_run_that_ends_inside_the_window_leaves_its_prompt(pipe, spool):
    with capture(pipe, spool):
        draw(pipe, "cancelled", **stopping(1))
        with pytest.raises(KeyError):
            draw(pipe, ["raised"] * 2, **stopping(1, KeyError()))
        draw(pipe, "cancelled late", **stopping(3))
        draw(pipe, "whole")
        draw(pipe, "one step", num_inference_steps=1)
    assert [whole for _, whole in kept(spool)] == [False, False, False, True, True, False]
    assert [text for text, _ in kept(spool)][:3] == ["cancelled", "raised", "raised"]
    assert labels(spool)[3].profile == labels(spool)[4].profile


def test_one_image_that_goes_nan_does_not_cost_the_others_trajectory(pipe, spool):
    latents = torch.randn(2, 4, 8, 8)
    latents[0, 0, 0, 0] = torch.nan
    with capture(pipe, spool):
        draw(pipe, ["broken", "fine"], latents=latents, output_type="latent")
    assert kept(spool) == [("broken", False), ("fine", True)]


def test_timesteps_that_rise_cost_no_prompt(pipe, spool):
    pipe.scheduler = diffusers.EulerDiscreteScheduler.from_config(pipe.scheduler.config)
    with capture(pipe, spool):
        draw(pipe, "a boot", num_inference_steps=None, timesteps=[900, 700, 800, 500, 100])
    assert kept(spool) == [("a boot", False)]


def test_every_pipeline_around_the_denoiser_is_captured_once(pipe, spool):
    earlier = quiet(diffusers.StableDiffusionImg2ImgPipeline(**pipe.components))
    stock = vars(type(pipe))["__call__"]
    with capture(pipe, spool):

        class Served(diffusers.StableDiffusionPipeline):
            def __call__(self, text, **settings):
                return super().__call__(text + "!", **settings)

        draw(earlier, "shared", image=PICTURE, strength=1.0)
        draw(quiet(type(pipe).from_pipe(pipe, scheduler=pipelines.ddim())), "derived")
        draw(quiet(Served(**pipe.components)), "subclass")
        draw(copy.deepcopy(pipe), "copied")
        draw(tiny_sd(), "another denoiser")
    draw(earlier, "afterwards", image=PICTURE)
    assert kept(spool) == [(each, True) for each in ("shared", "derived", "subclass!", "copied")]
    assert vars(type(pipe))["__call__"] is stock
    assert "__call__" not in vars(type(pipe.unet))


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("guided", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_hand_written_loop_counts_as_unchecked(pipe, spool, steps, guided, compiled, monkeypatch):
    if compiled:
        pipe.unet = torch.compile(pipe.unet, backend="eager")
    with capture(pipe, spool) as tally, torch.no_grad(), torch.compiler.set_stance("force_eager"):
        for images in (3, 2, 2):
            latents = torch.randn(images, 4, 8, 8)
            pipe.scheduler.set_timesteps(steps)
            for timestep in pipe.scheduler.timesteps:
                given = torch.cat([latents] * (2 if guided else 1))
                noise = pipe.unet(given, timestep, torch.zeros(len(given), 3, 16)).sample
                latents = pipe.scheduler.step(noise[:images], timestep, latents).prev_sample
    assert (kept(spool), tally) == ([None] * 7, Tally(logged=0, lost=7))


def test_a_call_that_hides_its_prompt_is_never_logged_without_it(pipe, spool):
    class Custom(diffusers.StableDiffusionPipeline):
        def __call__(self, text):
            self.unet(torch.zeros(1, 4, 8, 8), 999, self.encode_prompt(text, "cpu", 1, False)[0])

    with capture(pipe, spool):
        Custom(**pipe.components)("a boot")
    assert kept(spool) == [None]


def test_video_is_refused_on_entry(pipe, spool):
    parts = {name: pipe.components[name] for name in ("vae", "text_encoder", "tokenizer", "unet")}
    video = diffusers.TextToVideoSDPipeline(**parts, scheduler=pipe.scheduler)
    with pytest.raises(InputError, match="video"), capture(video, spool):
        pass


def with_freeu(pipe):
    pipe.enable_freeu(0.9, 0.2, 1.2, 1.4)
    return pipe, {}


def with_ip_adapter(pipe):
    return pipe, pipelines.load_ip_adapter(pipe)


def with_scaled_lora(pipe):
    pipe.set_adapters("default", 0.5)
    return pipe, {}


def with_controlnet(pipe):
    return pipelines.tiny_controlnet(pipe), {"image": PICTURE}


def as_img2img(pipe):
    return quiet(diffusers.StableDiffusionImg2ImgPipeline(**pipe.components)), {"image": PICTURE}


def as_inpainting(pipe):
    served = pipelines.tiny_controlnet(pipe, diffusers.StableDiffusionControlNetInpaintPipeline)
    return served, {"image": PICTURE, "mask_image": MASK, "control_image": PICTURE}


def with_steering_callback(pipe):
    return pipe, {"callback_on_step_end": lambda *given: {"latents": given[3]["latents"] * 0.9}}


@pytest.mark.parametrize(
    ("change", "uncovered"),
    [
        (with_freeu, []),
        (with_scaled_lora, []),
        (with_steering_callback, []),
        (with_ip_adapter, ["ip_adapter_image_embeds"]),
        (with_controlnet, ["controlnet", "image"]),
        (as_img2img, ["image"]),
        (as_inpainting, ["control_image", "controlnet", "image", "mask_image"]),
    ],
)
def test_an_extra_fits_no_plain_baseline_and_is_rerun_without(pipe, spool, change, uncovered):
    pipe.unet.add_adapter(LoraConfig(r=2, target_modules=["to_q"], init_lora_weights=False))
    with capture(pipe, spool):
        draw(pipe, "a boot")
        served, arguments = change(pipe)
        image = draw(served, "a boot", **arguments)
        plain_profile = Model(served).probe(num_inference_steps=5)
        ((_, rerun),) = Model(served).generate(plain_profile, [Trial("a boot", 0)], 4)
    plain, changed = entries(spool)
    assert plain.label.profile.id == plain_profile.id != changed.label.profile.id
    assert not changed.label.profile.follows_from_prompt
    assert other_inputs(changed.label.prompt) == uncovered
    assert plain.label.model_digest == changed.label.model_digest == rerun.label.model_digest
    assert np.array_equal(rerun.log.prediction, plain.log.prediction)
    assert np.array_equal(draw(served, "a boot", **arguments), image)


def test_a_step_cache_changes_the_profile_and_is_set_aside_for_a_rerun(spool):
    pipe = tiny_flux()
    with capture(pipe, spool):
        draw(pipe, "a boot")
        pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.9))
        draw(pipe, "a boot")
    plain, cached = entries(spool)
    assert cached.label.profile.sampler.opaque_inputs == ("step_cache",)
    ((_, rerun),) = Model(pipe).generate(plain.label.profile, [Trial("a boot", 0)], 99)
    assert np.array_equal(rerun.log.prediction, plain.log.prediction)
    assert pipe.transformer.is_cache_enabled


def test_latents_are_an_input_but_no_setting_and_half_a_run_is_a_setting(spool):
    pipe = tiny_sdxl()
    with capture(pipe, spool):
        draw(pipe, "a boot")
        draw(pipe, "a boot", latents=torch.randn(1, 4, 8, 8))
        draw(pipe, "a boot", denoising_end=0.8)
    plain, given, half = labels(spool)
    assert plain.profile.id == given.profile.id != half.profile.id
    assert (other_inputs(given.prompt), given.seed) == (["latents"], None)


@pytest.mark.parametrize("make", [pipelines.tiny_refiner, pipelines.tiny_inpainting])
def test_a_network_that_needs_a_picture_is_run_from_text_too(make):
    model = Model(make())
    profile = model.probe(num_inference_steps=5, height=16, width=32)
    assert (profile.follows_from_prompt, profile.shape, profile.calls) == (True, (4, 8, 16), 4)
    trials = [Trial("a boot", 0), Trial("a bag", 0)]
    boot, bag = (entry.log for _, entry in model.generate(profile, trials, 2))
    ((_, alone),) = model.generate(profile, trials[:1], 2)
    assert np.allclose(alone.log.prediction, boot.prediction, atol=1e-4)
    assert not np.allclose(bag.prediction, boot.prediction, atol=1e-4)


def test_a_one_step_model_has_a_profile_and_a_short_run_cleans_up(pipe, monkeypatch):
    cleaned = []
    monkeypatch.setattr(pipe, "maybe_free_model_hooks", lambda: cleaned.append(True))
    assert not Model(pipe).probe(num_inference_steps=1).has_window
    assert cleaned == [True]


def embedded(pipe, texts):
    if isinstance(pipe, diffusers.StableDiffusionPipeline):
        names, outputs = ["", "negative_"], pipe.encode_prompt(texts, "cpu", 1, True, ["dull"] * 2)
    elif isinstance(pipe, diffusers.FluxPipeline):
        names, outputs = ["", "pooled_"], pipe.encode_prompt(texts, None)
    else:
        names = ["", "negative_", "pooled_", "negative_pooled_"]
        others = [None] * (2 if isinstance(pipe, diffusers.StableDiffusion3Pipeline) else 1)
        outputs = pipe.encode_prompt(texts, *others, negative_prompt=["dull"] * 2)
    return {f"{name}prompt_embeds": each for name, each in zip(names, outputs, strict=False)}


@pytest.mark.parametrize("make", [tiny_sd, tiny_sdxl, tiny_sd3, tiny_flux])
def test_embeddings_get_their_text_or_are_kept_for_a_rerun(spool, make):
    pipe = make()
    unknown = embedded(pipe, ["a coat", "a tee"])
    with capture(pipe, spool):
        draw(pipe, "a boot")
        own = embedded(pipe, ["a boot", "a bag"])
        for given in (own, unknown):
            draw(pipe, **{name: each[1:] for name, each in given.items()})
    plain, known, textless = entries(spool)
    assert plain.label.profile == known.label.profile == textless.label.profile
    negative = {} if make is tiny_flux else {"negative_prompt": "dull"}
    assert prompt_texts(known.label.prompt) == {"prompt": "a bag"} | negative

    assert not prompt_texts(textless.label.prompt) and spool.can_rerun(textless.label.prompt)  # noqa: PT018
    runs = [Run(rerun_prompt(each.label.prompt), 0) for each in (textless, known)]
    reruns = dict(Model(pipe).generate(plain.label.profile, runs, 2, 4, embedding_loader(spool)))
    for position, served in enumerate((textless, known)):
        assert np.allclose(reruns[position].log.prediction, served.log.prediction[:2], atol=1e-4)
    stored = list((spool.folder / "embeddings").iterdir())
    assert len(stored) == len(unknown)
    assert not any(b"embedding" in path.read_bytes() for path in stored)
    stored[0].unlink()
    assert not spool.can_rerun(textless.label.prompt)


def test_one_line_attaches_the_text_to_a_servers_own_embeddings(pipe, spool):
    weighted = torch.randn(2, 16, 16)
    with capture(pipe, spool):
        draw(pipe, prompt_embeds=attach_text(weighted, ["a (red)++ boot", "a bag"]))
    assert kept(spool) == [("a (red)++ boot", True), ("a bag", True)]
    assert other_inputs(labels(spool)[0].prompt) == ["prompt_embeds"]
    with pytest.raises(InputError, match="one text for all 2 rows"):
        attach_text(weighted, ["a", "b", "c"])
