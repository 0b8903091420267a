"""What changes a model's digest, and what does not."""

import diffusers
import pytest
import torch
import transformers
from peft import LoKrConfig

from sentinel_core.errors import InputError
from sentinel_core.limits import LIMITS
from sentinel_diffusion import contents
from sentinel_diffusion.digest import Snapshot, model_digest, model_digest_later, model_parts
from sentinel_diffusion.identity.former import former_config
from tests.models import samples
from tests.models.samples import draw, load, vectors, write_lora
from tests.support import pipelines


@pytest.fixture
def lora(pipe, tmp_path):
    return write_lora(pipe, tmp_path / "style.safetensors")


def load_and_unload_an_embedding(pipe):
    pipe.load_textual_inversion({"<look>": vectors(0, 2)})
    pipe.unload_textual_inversion()


def compile_networks(pipe):
    pipe.unet, pipe.text_encoder = torch.compile(pipe.unet), torch.compile(pipe.text_encoder)


SERVING = {
    "fused projections": lambda pipe: pipe.fuse_qkv_projections(),
    "safety checker": lambda pipe: pipe.register_modules(**samples.safety_checker()),
    "IP-Adapter": samples.add_ip_adapter,
    "ControlNet": samples.with_controlnet,
    "img2img": diffusers.AutoPipelineForImage2Image.from_pipe,
    "model offload": lambda pipe: pipe.enable_model_cpu_offload(device="cpu"),
    "sequential offload": lambda pipe: pipe.enable_sequential_cpu_offload(device="cpu"),
    "compiled": compile_networks,
    "unloaded embedding": load_and_unload_an_embedding,
}


@pytest.mark.parametrize("change", SERVING.values(), ids=SERVING)
def test_the_way_of_serving_is_no_part_of_the_model(pipe, change):
    changed = change(pipe) or pipe
    assert model_digest(changed) == model_digest(pipelines.tiny_sd())


def test_what_serves_other_inputs_is_named(pipe):
    assert Snapshot(pipe.components).other_inputs == []
    steered = samples.with_controlnet(pipe)
    samples.add_ip_adapter(steered)
    assert Snapshot(steered.components).other_inputs == ["controlnet", "ip_adapter"]


def test_a_fused_projection_that_is_no_copy_counts(pipe):
    plain = model_digest(pipe)
    pipe.fuse_qkv_projections()
    next(each for name, each in pipe.unet.named_parameters() if "to_qkv" in name).data[1, 1] += 1
    assert model_digest(pipe) != plain


def test_a_lora_is_known_by_its_content_and_its_scale_is_told_apart(pipe, lora, tmp_path):
    base, named = model_digest(pipe), pipelines.tiny_sd()
    pipe.load_lora_weights(lora)
    parts = model_parts(pipe)
    assert (parts.base, len(parts.adapters)) == (base, 1)
    named.load_lora_weights(write_lora(named, tmp_path / "b.safetensors", 2), adapter_name="b")
    named.load_lora_weights(lora, adapter_name="a")

    def seen(names, scales):
        named.set_adapters(names, scales)
        snapshot = Snapshot(named.components)
        return snapshot.parts, snapshot.scales

    assert seen(["a"], [1]) == seen(["b", "a"], [0, 1]) == (parts, {})
    assert seen(["a"], [0.7]) == (parts, {parts.adapters[0]: 0.7})
    uneven, scales = seen(["a"], [{"unet": 1, "text_encoder": 0.5}])
    assert (uneven, len(scales)) == (parts, 1)
    assert len(seen(["a", "b"], [1, 1])[0].adapters) == 2
    named.disable_lora()
    assert model_digest(named) == base


def test_adapters_of_other_kinds_count_too(pipe):
    base = model_digest(pipe)
    pipe.unet.add_adapter(LoKrConfig(r=2, target_modules=["to_q"]))
    assert (model_parts(pipe).base, len(model_parts(pipe).adapters)) == (base, 1)


def test_one_changed_value_makes_another_adapter(pipe, lora):
    pipe.load_lora_weights(lora)
    pipe.load_textual_inversion({"<look>": vectors(0)})
    seen = {model_digest(pipe)}
    next(w for name, w in pipe.unet.named_parameters() if "lora_A" in name).data[0, 1] += 0.01
    seen.add(model_digest(pipe))
    pipe.text_encoder.get_input_embeddings().weight.data[-1, 3] += 1e-6
    seen.add(model_digest(pipe))
    assert len(seen) == 3


def test_embeddings_are_known_by_word_and_vectors_in_any_order(pipe):
    def digest_with(*loaded):
        for word, seed in loaded:
            pipe.load_textual_inversion({word: vectors(seed, 2)})
        digest = model_digest(pipe)
        pipe.unload_textual_inversion()
        return digest

    assert len({digest_with(each) for each in [("<a>", 0), ("<a>", 1), ("<b>", 0)]}) == 3
    assert digest_with(("<a>", 0), ("<b>", 1)) == digest_with(("<b>", 1), ("<a>", 0))


def test_more_embeddings_than_a_document_can_list_count_as_one(pipe):
    words = [f"<w{i}>" for i in range(LIMITS.adapters + 1)]
    pipe.load_textual_inversion(vectors(0, len(words)), token=words)
    assert len(model_parts(pipe).adapters) == 1


def test_spare_rows_that_an_embedding_drops_are_no_part_of_the_base(pipe):
    pipe.text_encoder.resize_token_embeddings(len(pipe.tokenizer) + 28, mean_resizing=False)
    base = model_digest(pipe)
    pipe.load_textual_inversion({"<look>": vectors(0)})
    assert model_parts(pipe).base == base


def test_a_digest_asked_for_later_is_that_of_the_call(pipe, lora):
    pipe.load_lora_weights(lora)
    pipe.load_textual_inversion({"<look>": vectors(0)})
    later = model_digest_later(pipe)
    pipe.unload_lora_weights()
    pipe.unload_textual_inversion()
    pipe.to(torch.bfloat16)
    same = pipelines.tiny_sd()
    same.load_lora_weights(lora)
    same.load_textual_inversion({"<look>": vectors(0)})
    assert later() == model_digest(same)


def test_weights_overwritten_before_they_were_hashed_give_no_digest(pipe):
    later = model_digest_later(pipe)
    pipe.unet.conv_in.weight.data += 1
    with pytest.raises(InputError, match="changed again"):
        later()


def test_nothing_is_hashed_again_while_nothing_changes(pipe, lora, monkeypatch):
    base = model_digest(pipe)
    pipe.load_lora_weights(lora)
    digest = model_digest(pipe)
    monkeypatch.setattr(contents, "raw_bytes", lambda _: pytest.fail("a tensor was hashed"))
    draw(pipe)
    assert model_digest(pipe) == digest
    pipe.unload_lora_weights()
    assert model_digest(pipe) == base


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("known_from", ["memory", "folder"])
def test_a_fused_lora_that_is_still_loaded_is_the_same_model(folder, lora, dtype, known_from):
    unfused = load(folder, dtype=dtype)
    unfused.load_lora_weights(lora)
    pipe = load(folder, dtype=dtype) if known_from == "folder" else pipelines.tiny_sd().to(dtype)
    pipe.load_lora_weights(lora)
    if known_from == "memory":
        model_digest(pipe)
    pipe.fuse_lora(lora_scale=0.5)
    snapshot = Snapshot(pipe.components)
    assert (snapshot.parts, [*snapshot.scales.values()]) == (model_parts(unfused), [0.5])

    next(w for name, w in pipe.unet.named_parameters() if "base_layer" in name).data += 0.01
    assert model_parts(pipe).base != snapshot.parts.base


def test_a_lora_fused_for_good_makes_another_base(pipe, lora):
    base = model_digest(pipe)
    pipe.load_lora_weights(lora)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    assert model_parts(pipe).base != base
    assert model_parts(pipe).adapters == ()


def test_a_vae_cast_up_is_the_same_and_one_with_more_precision_is_not():
    half = model_digest(pipelines.tiny_sdxl().to(torch.float16))
    pipe = pipelines.tiny_sdxl().to(torch.float16)
    pipe.vae.to(torch.float32)
    assert model_digest(pipe) == half
    pipe.vae = pipelines.tiny_sdxl().vae
    assert model_digest(pipe) != half


def test_a_default_that_a_library_adds_changes_nothing(monkeypatch):
    before = pipelines.tiny_sd()
    digest, former = model_digest(before), former_config(before.text_encoder)
    stock = transformers.CLIPTextConfig.to_dict
    monkeypatch.setattr(transformers.CLIPTextConfig, "to_dict", lambda c: stock(c) | {"new": 3})
    after = pipelines.tiny_sd()
    assert (model_digest(after), former_config(after.text_encoder)) == (digest, former)
    after.text_encoder.config.hidden_act = "gelu"
    assert model_digest(after) != digest


def test_a_tokenizer_is_described_without_its_defaults(pipe):
    described = contents.tokenizer_description(pipe.tokenizer)["backend"]["model"]
    # tokenizers added these two over the years.
    assert not described.keys() & {"byte_fallback", "ignore_merges"}
    pipe.tokenizer.backend_tokenizer.model.ignore_merges = True
    assert contents.tokenizer_description(pipe.tokenizer)["backend"]["model"]["ignore_merges"]
