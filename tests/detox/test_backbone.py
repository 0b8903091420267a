import copy

import diffusers
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import BertTokenizer, PreTrainedTokenizerFast

from provider_client.diffusion.model import Model
from sentinel_core.errors import InputError
from sentinel_diffusion.backbone.families import backbone_of
from sentinel_diffusion.backbone.objective import Objective
from sentinel_diffusion.backbone.tokens import common_words
from sentinel_diffusion.settings import call_signature
from tests.support import pipelines

PROMPT = "a red bag zq"
FAMILIES = [pipelines.tiny_sd, pipelines.tiny_sdxl, pipelines.tiny_sd3, pipelines.tiny_flux]


def profile_of(pipe):
    is_t5 = "max_sequence_length" in call_signature(pipe).parameters
    length = {"max_sequence_length": 8} if is_t5 else {}
    return Model(pipe).probe(num_inference_steps=2, guidance_scale=2.0, **length)


def tiny_lcm():
    pipe = pipelines.tiny_sd()
    pipe.unet = pipelines.unet(cross_attention_dim=pipelines.WIDTH, time_cond_proj_dim=8)
    return pipe


@pytest.mark.parametrize("make", [*FAMILIES, tiny_lcm])
@torch.no_grad()
def test_the_denoiser_is_called_as_the_stock_pipeline_calls_it(make):
    pipe = make()
    profile = profile_of(pipe)
    backbone, calls = backbone_of(pipe, profile), []
    hook = backbone.denoiser.register_forward_hook(
        lambda _, args, kwargs, output: calls.append(
            (args or [kwargs["hidden_states"]], output[0])
        ),
        with_kwargs=True,
    )
    pipe(PROMPT, **profile.sampler.arguments)
    hook.remove()
    sample, expected = calls[0][0][0], calls[0][1]
    text = backbone.encode([PROMPT])
    if make is pipelines.tiny_flux:
        sample, expected = (
            pipe._unpack_latents(each, *backbone.size, pipe.vae_scale_factor)
            for each in (sample, expected)
        )
    elif backbone.guidance > 1:
        text = {name: torch.cat([backbone.unconditional()[name], text[name]]) for name in text}
    noised = backbone.objective.at(sample, torch.tensor(profile.timestep[0]))
    torch.testing.assert_close(backbone.predict(noised, text), expected)


@pytest.mark.parametrize("kind", ["epsilon", "v_prediction", "sample", "flow"])
def test_noise_and_targets_are_those_of_the_scheduler(kind):
    images, noise = torch.randn(2, 3, 4, 2, 2, generator=torch.Generator().manual_seed(0))
    if kind == "flow":
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)
        timesteps = scheduler.timesteps[[10, 500, 900]]
        sample, target = scheduler.scale_noise(images, timesteps, noise), noise - images
    else:
        scheduler, timesteps = pipelines.ddim(prediction_type=kind), torch.tensor([990, 500, 10])
        sample = scheduler.add_noise(images, noise, timesteps)
        velocity = scheduler.get_velocity(images, noise, timesteps)
        target = {"epsilon": noise, "v_prediction": velocity, "sample": images}[kind]
    objective = Objective(scheduler)
    noised = objective.noised(images, noise, timesteps)
    torch.testing.assert_close(noised.sample, sample)
    torch.testing.assert_close(objective.target(noised, images, noise), target)
    torch.testing.assert_close(objective.estimates(noised, target), (images, noise))


def test_images_are_encoded_on_the_scale_that_the_pipeline_decodes():
    pipe = pipelines.tiny_sd3()
    pipe.vae.register_to_config(shift_factor=0.3, scaling_factor=1.5)
    backbone = backbone_of(pipe, profile_of(pipe))
    (image,) = pipe(PROMPT, num_inference_steps=1).images
    raw = pipe.vae.encode(pipe.image_processor.preprocess(image)).latent_dist.mode()
    torch.testing.assert_close(backbone.latents([image]) / 1.5 + 0.3, raw)
    assert backbone.latents([image.resize((50, 30))]).shape == raw.shape


def test_a_pipeline_without_text_is_refused_by_name():
    with pytest.raises(InputError, match="cannot train a DDPMPipeline"):
        backbone_of(pipelines.tiny_ddpm(), profile_of(pipelines.tiny_sd()))


def test_common_words_are_whole_words_whichever_way_the_tokenizer_marks_them():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "the", "##ing", "cat", "42"]
    word_piece = BertTokenizer(vocab={piece: at for at, piece in enumerate(pieces)})
    pieces = ["<unk>", "\u2581", "\u2581a", "\u2581the", "ing", "\u2581cat", "\u258142"]
    unigram = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    unigram.pre_tokenizer, unigram.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    for tokenizer in (word_piece, PreTrainedTokenizerFast(tokenizer_object=unigram)):
        assert common_words(tokenizer) == ["the", "cat"]


def test_a_copied_clip_tokenizer_has_the_same_common_words():
    # A model with adapters has such a copy, which decodes with its end-of-word marks.
    original = pipelines.tokenizer()
    assert "bag" in common_words(original)
    assert common_words(copy.deepcopy(original)) == common_words(original)
