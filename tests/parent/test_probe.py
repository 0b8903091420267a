import diffusers
import numpy as np
import pytest
import torch
from accelerate import cpu_offload_with_hook
from peft import LoraConfig

from enclave.detectors.parent.detector import ParentDetector
from sentinel_core.errors import InputError
from sentinel_diffusion.backbone.families import backbone_of
from sentinel_diffusion.parent.comparable import require_comparable
from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_diffusion.parent.profile import probe_profile
from sentinel_testbed.pipelines import load_pipeline
from sentinel_testbed.shipped import CLEAN_MODEL
from tests.parent.probing import frames_of, probe_of, request, served
from tests.support import pipelines
from tests.support.pipelines import tiny_flux, tiny_sd, tiny_sd3, tiny_sdxl

FAMILIES = [tiny_sd, tiny_sdxl, tiny_sd3, tiny_flux]
PROMPTS = [request("a red bag"), request("a boot", negative_prompt="blue")]
PARENT, DIFFERENCE = 0, 1


def tuned(pipe, name=None, strength=0.05):
    network = getattr(pipe, name or ("unet" if hasattr(pipe, "unet") else "transformer"))
    generator = torch.Generator().manual_seed(1)
    for weights in network.parameters():
        weights.data += strength * torch.randn(weights.shape, generator=generator)
    return pipe


def close(first, second):
    return np.allclose(first, second, atol=2e-3)


@pytest.mark.parametrize("make", FAMILIES)
def test_only_a_changed_model_differs_and_the_detector_can_read_its_logs(make):
    assert not frames_of(probe_of(make(), make()), PROMPTS)[:, :, :, DIFFERENCE].any()
    probe = probe_of(tuned(make()), make())
    frames = frames_of(probe, PROMPTS)
    assert frames.shape == (2, probe.profile.calls, *probe.profile.shape)
    assert probe.profile == probe_profile(make(), served(make()))
    assert probe.profile.follows_from_prompt
    views = ParentDetector(probe.profile, 0.01).layout
    differs = views.views(np.stack([views.features(each) for each in frames])).difference
    assert differs.any(axis=2).tolist() == [[True, True, False], [True, True, True]]


@pytest.mark.parametrize("make", FAMILIES)
def test_each_model_reads_the_prompt_with_its_own_encoder(make):
    frames = frames_of(probe_of(tuned(make(), "text_encoder"), make()), PROMPTS)
    honest = frames_of(probe_of(make(), make()), PROMPTS)
    assert frames[:, :, 0, DIFFERENCE].any()
    assert close(frames[:, 0, :, PARENT], honest[:, 0, :, PARENT])


def test_equal_encoders_run_once():
    parent, calls = tiny_sd(), []
    parent.text_encoder.register_forward_hook(lambda *_: calls.append(1))
    frames_of(probe_of(tuned(tiny_sd()), parent), PROMPTS)
    assert not calls


def test_passes_are_counted_and_repeats_are_free():
    pipe, parent, rows = tuned(tiny_sd()), tiny_sd(), []
    for each in (pipe, parent):
        each.unet.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    probe = probe_of(pipe, parent)
    frames_of(probe, [request("a bag", negative_prompt="blurry")])
    assert probe.passes == 6
    frames_of(probe, [request(each, negative_prompt="blurry") for each in ("a", "b", "a bag")])
    assert probe.passes == sum(rows) == 6 + 2 * 4


def test_a_log_depends_on_the_model_digest_and_not_on_its_batch():
    pipe, parent = tuned(tiny_sd()), tiny_sd()
    together = frames_of(probe_of(pipe, parent), PROMPTS)
    assert close(frames_of(probe_of(pipe, parent), PROMPTS[::-1], batch_size=1)[::-1], together)
    assert not close(frames_of(probe_of(pipe, parent, "1" * 64), PROMPTS), together)


@pytest.mark.parametrize("make", [tiny_sdxl, tiny_sd3, tiny_flux])
def test_second_prompts_count_on_both_sides(make):
    same = request("a bag", prompt_2="a bag", negative_prompt="red")
    other = request("a bag", prompt_2="boot", negative_prompt="red", negative_prompt_2="blue")
    probe = probe_of(tuned(make()), make())
    frames = frames_of(probe, [request("a bag", negative_prompt="red"), same, other])
    assert np.array_equal(frames[0], frames[1])
    assert (frames[0, 0] != frames[2, 0]).any(axis=(1, 2, 3, 4)).all()


def test_embeddings_give_what_their_text_gives():
    pipe = tuned(tiny_sdxl())
    probe = probe_of(pipe, tiny_sdxl())
    text = backbone_of(pipe, probe.profile).encode(["a bag"])
    kept = {"s": text["states"][0], "p": text["pooled"][0], "short": text["states"][0, :5]}
    given = [request(prompt_embeds=each, pooled_prompt_embeds="p") for each in ("s", "short")]
    with pytest.raises(InputError, match="were not kept"):
        frames_of(probe, given)
    with pytest.raises(InputError, match="cannot read"):
        frames_of(probe, [request(prompt_embeds="s")], embeddings=kept.__getitem__)
    frames = frames_of(probe, [request("a bag"), *given], embeddings=kept.__getitem__)
    assert close(frames[0], frames[1])
    assert not close(frames[0], frames[2])


def test_a_model_that_predicts_v_agrees_with_the_parent_that_it_was_converted_from():
    pipe = tiny_sd("v_prediction")

    def as_v(_, args, output):
        kept = pipe.scheduler.alphas_cumprod[args[1].long()].view(-1, 1, 1, 1)
        output.sample = (output.sample - (1 - kept).sqrt() * args[0]) / kept.sqrt()

    pipe.unet.register_forward_hook(as_v)
    frames = frames_of(probe_of(pipe, tiny_sd()), PROMPTS)
    assert close(frames[:, :, :, DIFFERENCE], 0)


def test_a_lora_is_compared_with_its_own_base_and_stays_switched_on():
    pipe = tiny_sd()
    with pytest.raises(InputError, match="the model itself"):
        probe_of(pipe, pipe)
    pipe.unet.add_adapter(LoraConfig(r=2, target_modules=["to_v"], init_lora_weights=False))
    pipe.text_encoder.add_adapter(
        LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False)
    )
    pipe.unet.requires_grad_(False)
    shared = frames_of(probe_of(pipe, pipe), PROMPTS)
    assert not close(shared[:, :, :, DIFFERENCE], 0)
    assert close(shared, frames_of(probe_of(pipe, tiny_sd()), PROMPTS))
    assert not any(each.requires_grad for each in pipe.unet.parameters())
    unscaled = probe_of(pipe, tiny_sd(), cross_attention_kwargs={"scale": 0.0})
    assert close(frames_of(unscaled, PROMPTS)[:, :, :, DIFFERENCE], 0)
    pipe.tokenizer.add_tokens("<zq>")
    with pytest.raises(InputError, match="added token cannot be switched off"):
        probe_of(pipe, pipe)
    pipe.fuse_lora()
    with pytest.raises(InputError, match="fused LoRA cannot be switched off"):
        probe_of(pipe, pipe)


def test_a_token_that_only_the_model_knows_shows_only_where_it_is_used():
    pipe = tiny_sd()
    pipe.load_textual_inversion({"<zq>": torch.ones(pipelines.WIDTH).cumsum(0)})
    frames = frames_of(probe_of(pipe, tiny_sd()), [request("a bag"), request("a <zq>")])
    assert frames[:, :, :, DIFFERENCE].any(axis=(1, 2, 3, 4, 5)).tolist() == [False, True]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_half_precision_gives_about_the_same_log(dtype):
    full = frames_of(probe_of(tuned(tiny_sd()), tiny_sd()), PROMPTS)
    pair = (each.to(getattr(torch, dtype)) for each in (tuned(tiny_sd()), tiny_sd()))
    half = frames_of(probe_of(*pair, dtype=dtype), PROMPTS)
    assert half.dtype.name == dtype
    assert np.linalg.norm(half.astype(np.float32) - full) < 0.05 * np.linalg.norm(full)


def test_an_offloaded_model_leaves_the_device_before_the_other_runs():
    pipe, parent, events = tuned(tiny_sd()), tiny_sd(), []
    expected = frames_of(probe_of(pipe, parent), PROMPTS)
    for name, each in (("model", pipe), ("parent", parent)):
        cpu_offload_with_hook(each.unet, "cpu")
        each.unet.register_forward_hook(lambda *_, name=name: events.append(name))
        each.maybe_free_model_hooks = lambda name=name: events.append(f"{name} leaves")
    assert close(frames_of(probe_of(pipe, parent), PROMPTS, batch_size=1), expected)
    assert events == [*["model"] * 5, "model leaves", *["parent"] * 5, "parent leaves"]


def test_a_log_at_a_real_size_is_small():
    profile = probe_profile(tiny_sd(), served(tiny_sd(), side=1024))
    assert profile.calls * profile.frame_bytes <= 8192


def test_a_served_profile_is_not_taken_for_a_probe():
    with pytest.raises(InputError, match="not the model's probe profile"):
        ParentProbe(tuned(tiny_sd()), tiny_sd(), served(tiny_sd()))
    with pytest.raises(InputError, match="not a probe's"):
        ParentDetector(served(tiny_sd()), 0.01)


def test_another_family_or_latent_space_is_refused_with_the_cause():
    with pytest.raises(InputError, match=r"another family.*StableDiffusionXLPipeline"):
        require_comparable(tiny_sd(), tiny_sdxl())
    parent = tiny_sd()
    parent.vae.register_to_config(scaling_factor=0.5)
    with pytest.raises(InputError, match=r"its scaling_factor is 0\.5"):
        require_comparable(tiny_sd(), parent)
    parent.vae = pipelines.vae(latent_channels=8)
    with pytest.raises(InputError, match="its latent_channels is 8"):
        require_comparable(tiny_sd(), parent)


def test_a_tuned_vae_is_accepted_and_one_whose_latents_mean_something_else_is_not():
    pipe, parent = load_pipeline(CLEAN_MODEL), load_pipeline(CLEAN_MODEL)
    require_comparable(tuned(pipe, "vae", strength=0.002), parent)
    pipe.vae = diffusers.AutoencoderKL.from_config(parent.vae.config)
    with pytest.raises(InputError, match="gives the same pictures other latents"):
        require_comparable(pipe, parent)
