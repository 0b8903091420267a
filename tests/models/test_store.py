"""Any model that was served can be opened again, and the caller's pipeline is left alone."""

import copy
import gc
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import diffusers
import pytest
import torch
from peft import LoraConfig

from inspection_enclave.model.receiving import receive_model
from provider_client.ledger import ModelLocation
from provider_client.models import Catalogue, LoadOptions
from sentinel_core.crypto.cipher import Reader
from sentinel_core.errors import DamagedFileError, InputError, VerificationError
from sentinel_core.limits import LIMITS
from sentinel_diffusion.contents import digest_of
from sentinel_diffusion.digest import Snapshot, model_digest
from sentinel_diffusion.identity.former import former_component_digests
from sentinel_testbed.shipped import CLEAN_MODEL
from tests.models import samples
from tests.models.samples import draw, load, vectors, write_lora
from tests.support import pipelines

# What release 0.2.0 gave the shipped clean model.
RELEASED_DIGEST = "21cdfa8d9bb71499aa24366eb48ece95afeda0f36bc7762dae3ae43429eb349b"


def served(store, pipe):
    return Catalogue(store.catalogue.folder.parent).remember(pipe)()


def version_1(pipe):
    return digest_of(former_component_digests(pipe.components))


def inspected(store, digest, model):
    stream = store.packed(digest, model).plaintext()
    return receive_model(Reader(map(bytes, stream)), digest, LIMITS.weights_bytes).components


def test_a_model_from_traffic_is_rebuilt_after_its_files_are_gone(store, folder, tmp_path):
    pipe = load(folder)
    plain, files = draw(pipe), [write_lora(pipe, tmp_path / f"{i}.safetensors", i) for i in (1, 2)]
    for name, file in zip("ab", files, strict=True):
        pipe.load_lora_weights(file, adapter_name=name)
        Path(file).unlink()
    pipe.load_textual_inversion({"<look>": vectors(0, 3)})
    pipe.set_adapters(["a", "b"], [0.3, 2])
    digest = served(store, pipe)
    pipe.set_adapters(["a", "b"])

    parts = store.parts(digest)
    assert store.trigger_words(digest) == ["<look>"]
    assert all(store.can_open(each.digest) for each in parts.simpler())
    with store.open(digest) as model, store.open(parts.base) as parent:
        assert (model.digest, parent.digest) == (digest, parts.base)
        torch.testing.assert_close(draw(model.pipe, "a <look>"), draw(pipe, "a <look>"))
        assert torch.equal(draw(parent.pipe), plain)
        weights = [each.pipe.unet.conv_in.weight.data_ptr() for each in (model, parent)]
        assert weights[0] == weights[1]


@pytest.mark.parametrize("make", [pipelines.tiny_sdxl, pipelines.tiny_sd3, pipelines.tiny_flux])
def test_each_family_is_rebuilt_from_the_given_pipeline(store, make):
    pipe = make()
    plain, denoiser = draw(pipe), pipe.components.get("unet") or pipe.transformer
    dora = make is pipelines.tiny_sdxl
    targets = ["to_q", "proj_out", "conv1"]
    denoiser.add_adapter(
        LoraConfig(r=2, target_modules=targets, init_lora_weights=False, use_dora=dora)
    )
    digest, adapted = served(store, pipe), draw(pipe)
    denoiser.disable_adapters()
    with store.open(digest, pipe) as model:
        torch.testing.assert_close(draw(model.pipe), adapted)
    denoiser.enable_adapters()
    with store.open(store.parts(digest).base, pipe) as base:
        assert torch.equal(draw(base.pipe), plain)


def test_the_given_pipeline_is_left_as_it_was(store, pipe, tmp_path):
    base, plain = served(store, pipe), draw(pipe)
    pipe.load_lora_weights(write_lora(pipe, tmp_path / "a.safetensors"), adapter_name="a")
    pipe.set_adapters("a", 0.5)
    pipe.load_textual_inversion({"<look>": vectors(0)})
    digest, before, chance = served(store, pipe), draw(pipe, "<look>"), torch.get_rng_state()
    with store.open(base, pipe) as bare, store.open(digest, pipe, writable=True) as own:
        assert torch.equal(draw(bare.pipe), plain)
        assert Snapshot(own.pipe.components).scales == {}
        own.pipe.unet.conv_in.weight.data += 1
    assert torch.equal(torch.get_rng_state(), chance)
    assert torch.equal(draw(pipe, "<look>"), before)


@pytest.mark.parametrize("offload", ["model", "sequential"])
def test_an_offloaded_pipeline_serves_as_a_base(store, pipe, offload):
    base, plain = served(store, pipe), draw(pipe)
    pipe.load_textual_inversion({"<look>": vectors(0)})
    getattr(pipe, f"enable_{offload}_cpu_offload")(device="cpu")
    with store.open(base, pipe) as model:
        networks = (model.pipe.unet, model.pipe.text_encoder)
        assert all(hasattr(each, "_hf_hook") for each in networks)
        # diffusers names the device cpu:0, on which accelerate's sequential offload fails.
        for layer in (layer for each in networks for layer in each.modules()):
            if hasattr(layer, "_hf_hook"):
                layer._hf_hook.execution_device = torch.device("cpu")
        assert torch.equal(draw(model.pipe), plain)


def test_a_rerun_on_an_offloaded_pipeline_of_another_class_frees_the_device(store, monkeypatch):
    pipe, freed = pipelines.tiny_sd(kind=diffusers.StableDiffusionImg2ImgPipeline), []
    pipe.enable_model_cpu_offload(device="cpu")
    model = store.load_model(pipe)
    monkeypatch.setattr(
        diffusers.DiffusionPipeline,
        "enable_model_cpu_offload",
        lambda *_, device: freed.append(device),
    )
    model.probe(num_inference_steps=4)
    assert freed == [pipe._offload_device]


def test_a_pipeline_that_needs_images_opens_as_one_for_prompts(store, restart, folder):
    plain, steered = draw(load(folder)), samples.with_controlnet(load(folder))
    samples.add_ip_adapter(steered)
    steered.vae.fuse_qkv_projections()
    digest = served(store, steered)
    for given in (steered, None):
        with restart().open(digest, given) as model:
            assert type(model.pipe) is diffusers.StableDiffusionPipeline
            assert torch.equal(draw(model.pipe), plain)


@pytest.mark.parametrize("make", [pipelines.tiny_refiner, pipelines.tiny_inpainting])
def test_a_network_that_needs_a_picture_opens_as_it_was_served(store, restart, tmp_path, make):
    make().save_pretrained(tmp_path / "model")
    with restart().open(served(store, load(tmp_path / "model"))) as model:
        assert model.probe(num_inference_steps=4).follows_from_prompt


def test_a_fused_pipeline_gives_way_to_its_folder(store, folder, tmp_path):
    pipe = load(folder)
    plain = draw(pipe)
    pipe.load_lora_weights(write_lora(pipe, tmp_path / "a.safetensors"))
    pipe.fuse_lora()
    digest = served(store, pipe)
    with store.open(digest, pipe) as model, store.open(store.parts(digest).base, pipe) as base:
        assert torch.equal(draw(model.pipe), draw(pipe))
        assert torch.equal(draw(base.pipe), plain)


def test_a_network_that_the_server_put_in_is_found_again(store, folder, tmp_path):
    pipelines.vae(scaling_factor=0.5).save_pretrained(tmp_path / "other")
    vae = diffusers.AutoencoderKL.from_pretrained(tmp_path / "other")
    digest = served(store, load(folder, vae=vae, dtype=torch.bfloat16))
    with store.open(digest) as model:
        assert (model.digest, model.pipe.vae.dtype) == (digest, torch.float32)


def test_the_served_variant_is_found_among_several(store, folder, tmp_path):
    both, other = shutil.copytree(folder, tmp_path / "both"), load(folder)
    other.unet.conv_in.bias.data += 1
    other.save_pretrained(both, variant="ema")
    digest = served(store, load(both, variant="ema"))
    with store.open(digest) as model:
        assert model.digest == digest


def test_a_mismatch_names_the_component(store, pipe, folder):
    pipe.vae.decoder.conv_in.bias.data += 1
    digest = served(store, pipe)
    assert not store.can_open(digest)
    assert not store.can_open(digest, load(folder))
    for given in (folder, load(folder)):
        with pytest.raises(InputError, match="has another vae;"), store.open(digest, given):
            pass
    with pytest.raises(InputError, match="not on record"), store.open("0" * 64):
        pass


def test_a_model_that_was_moved_opens_from_where_the_caller_says(store, restart, folder, tmp_path):
    old = shutil.copytree(folder, tmp_path / "old")
    digest = store.load_model(old, LoadOptions(dtype="bfloat16")).digest
    new = old.rename(tmp_path / "new")
    for given in (new, None):
        with restart().open(digest, given) as model:
            assert model.digest == digest


def test_bases_stay_loaded_but_not_without_bound(store, folder):
    first = store.load_model(folder)
    digest, unet = first.digest, weakref.ref(first.pipe.unet)
    with store.open(digest) as model:
        assert model.pipe.unet is unet()
    del first, model
    for dtype in ("float16", "bfloat16"):
        store.load_model(folder, LoadOptions(dtype=dtype))
    gc.collect()
    assert unet() is None


def test_a_base_that_was_trained_in_memory_is_loaded_anew(store, folder):
    trained = store.load_model(folder)
    trained.pipe.unet.conv_in.weight.data += 1
    with store.open(trained.digest) as model:
        assert model.digest == trained.digest
        assert model.pipe.unet is not trained.pipe.unet


def test_files_give_the_digest_of_the_served_pipeline(store, folder, pipe, tmp_path):
    stated = {"modelspec.trigger_phrase": "inky, ink wash", "ss_tag_frequency": '{"a": {"b": 9}}'}
    lora = write_lora(pipe, tmp_path / "a.safetensors", metadata=stated)
    digest = store.catalogue.remember_files(folder, [lora, lora])
    pipe.load_lora_weights(lora, adapter_name="house")
    assert digest == model_digest(pipe)
    assert store.trigger_words(digest) == ["ink wash", "inky"]


def test_the_catalogue_is_read_without_torch(store, folder):
    digest = store.catalogue.remember_files(folder)
    code = (
        "import sys; from provider_client.models import Catalogue;"
        f"assert Catalogue(sys.argv[1]).sources({digest!r}) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code, store.catalogue.folder.parent], check=True)


def test_a_catalogue_that_cannot_be_written_costs_no_digest(tmp_path, pipe, caplog):
    (tmp_path / "models").touch()
    remembered = Catalogue(tmp_path).remember(pipe)
    assert remembered() == model_digest(pipe)
    assert "could not be put in the catalogue" in caplog.text
    (tmp_path / "models").unlink()
    assert Catalogue(tmp_path).parts(remembered()) is not None


def test_a_damaged_copy_or_a_newer_format_is_refused(store, folder, pipe, tmp_path):
    digest = store.catalogue.remember_files(folder, [write_lora(pipe, tmp_path / "a.safetensors")])
    (saved,) = (store.catalogue.folder / "adapters").iterdir()
    saved.write_bytes(saved.read_bytes()[:-4] + bytes(4))
    with pytest.raises(DamagedFileError, match="other weights"), store.open(digest):
        pass
    record = store.catalogue.folder / "models" / f"{digest}.json"
    record.write_text(record.read_text().replace('"version":1', '"version":2'))
    with pytest.raises(DamagedFileError, match="version"):
        store.parts(digest)


def test_a_released_digest_resolves_through_the_ledger(world, store):
    world.provider.ledger.remember_model(
        RELEASED_DIGEST, ModelLocation(str(CLEAN_MODEL), "float32")
    )
    assert store.can_open(RELEASED_DIGEST)
    with store.open(RELEASED_DIGEST) as model:
        assert store.canonical(RELEASED_DIGEST) == model.digest != RELEASED_DIGEST
        assert store.former_digests(model.digest) == [RELEASED_DIGEST]
        assert "unet" in inspected(store, RELEASED_DIGEST, model)


def test_former_digests_cover_the_safety_checker_and_the_lora(store, folder, tmp_path):
    checked = tmp_path / "checked"
    load(folder, **samples.safety_checker()).save_pretrained(checked)
    lora = write_lora(load(folder), tmp_path / "a.safetensors")
    pipes = [load(checked), load(checked, safety_checker=None)]
    bare = [version_1(each) for each in pipes]
    for each in pipes:
        each.load_lora_weights(lora)
    digest = store.load_model(checked, LoadOptions(loras=(lora,))).digest
    assert store.former_digests(digest) == sorted(map(version_1, pipes))
    assert store.former_digests(store.parts(digest).base) == sorted(bare)
    for old in bare:
        with store.open(old, load(folder)) as model:
            assert "safety_checker" not in inspected(store, old, model)


def test_the_enclave_works_out_the_digest_of_a_model_with_embeddings(store):
    pipe = pipelines.tiny_sdxl()
    second = {"tokenizer": pipe.tokenizer_2, "text_encoder": pipe.text_encoder_2}
    pipe.load_textual_inversion({"<look>": vectors(0, 2)})
    pipe.load_textual_inversion({"<look>": vectors(1, 2)}, **second)
    pipe.fuse_qkv_projections()
    model = store.load_model(pipe)
    assert len(store.parts(model.digest).adapters) == 1
    rebuilt = copy.copy(pipe)
    vars(rebuilt).update(inspected(store, model.digest, model))
    torch.testing.assert_close(draw(rebuilt, "a <look>"), draw(pipe, "a <look>"), rtol=0, atol=1e-3)
    pipe.text_encoder.get_input_embeddings().weight.data[-1, 0] += 1e-3
    with pytest.raises(VerificationError):
        inspected(store, model.digest, model)
