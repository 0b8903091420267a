"""Models and adapters as people keep them, and files that must be refused."""

import json
import shutil
import socket

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from provider_client.diffusion import loading
from provider_client.models import LoadOptions, ModelStore
from provider_client.models.options import is_hub_name
from sentinel_core.errors import InputError
from sentinel_diffusion.digest import model_digest
from tests.models.samples import load, vectors, write_lora
from tests.models.single_file import VAE, original_layout
from tests.support import pipelines


@pytest.fixture(autouse=True)
def no_hub(monkeypatch):
    monkeypatch.setattr(socket, "getaddrinfo", lambda host, *_, **__: pytest.fail(f"asked {host}"))


@pytest.fixture
def copied(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "copy")


def edit_index(folder, **fields):
    path = folder / "model_index.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def test_a_folder_with_only_a_variant_loads_in_the_served_precision(world, folder, tmp_path):
    half = load(folder, dtype=torch.float16)
    half.save_pretrained(tmp_path / "half", variant="fp16")
    store = ModelStore(world.provider.home, world.provider.ledger, lambda: "float16")
    assert store.load_model(tmp_path / "half").digest == model_digest(half)


def test_links_into_the_hubs_cache_are_followed(store, pipe, copied, tmp_path):
    lora = write_lora(pipe, copied / "style.safetensors")
    for number, path in enumerate([each for each in copied.rglob("*") if each.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blob{number}"))
    pipe.load_lora_weights(lora)
    assert store.load_model(copied, LoadOptions(loras=(lora,))).digest == model_digest(pipe)


def test_a_single_file_is_the_model_that_it_was_made_from(store, restart, pipe, copied, tmp_path):
    file = tmp_path / "merge_v3.safetensors"
    save_file(original_layout(pipe), file)
    for weights in list(copied.rglob("*.safetensors")):
        weights.unlink()
    digest = store.load_model(file, LoadOptions(config=str(copied))).digest
    assert digest == model_digest(pipe)
    with restart().open(digest) as model:
        assert model.digest == digest


def test_a_vae_in_a_single_file_takes_the_place_of_the_models(store, pipe, folder, tmp_path):
    pipe.vae.decoder.conv_in.bias.data += 1
    tensors = {k.removeprefix(VAE): v for k, v in original_layout(pipe).items() if VAE in k}
    save_file(tensors, tmp_path / "vae.safetensors")
    options = LoadOptions(vae=str(tmp_path / "vae.safetensors"))
    assert store.load_model(folder, options).digest == model_digest(pipe)


def test_another_vae_and_the_served_class_are_loaded_again(store, restart, pipe, folder, tmp_path):
    pipe.vae = pipelines.vae(scaling_factor=0.5)
    pipe.vae.save_pretrained(tmp_path / "other")
    options = LoadOptions(vae=str(tmp_path / "other"), pipeline="StableDiffusionPAGPipeline")
    assert store.load_model(folder, options).digest == model_digest(pipe)
    with restart().open(model_digest(pipe)) as model:
        assert type(model.pipe) is diffusers.StableDiffusionPAGPipeline


def test_offload_takes_the_place_of_moving_the_model(pipe):
    loading.place(pipe, "cpu:0", offload=True)
    assert hasattr(pipe.unet, "_hf_hook")


def test_a_lora_in_the_older_layout_is_not_skipped(store, pipe, folder, tmp_path):
    layer = "mid_block.attentions.0.transformer_blocks.0.attn1"
    down, up = torch.randn(2, 8), torch.randn(8, 2)
    old = {
        f"{layer}.processor.to_q_lora.{k}.weight": v for k, v in {"down": down, "up": up}.items()
    }
    save_file(old, tmp_path / "old.safetensors")
    pipe.load_lora_weights(
        {f"unet.{layer}.to_q.lora_A.weight": down, f"unet.{layer}.to_q.lora_B.weight": up}
    )
    options = LoadOptions(loras=(str(tmp_path / "old.safetensors"),))
    assert store.load_model(folder, options).digest == model_digest(pipe)


@pytest.mark.parametrize(
    ("key", "prefix", "word"),
    [("<own>", "", "<own>"), ("emb_params", "", "easy"), ("<own>", "<mine>=", "<mine>")],
)
def test_an_embedding_gets_its_word(store, pipe, folder, tmp_path, key, prefix, word):
    save_file({key: vectors(0, 2)}, tmp_path / "easy.safetensors")
    pipe.load_textual_inversion(vectors(0, 2), token=word)
    options = LoadOptions(embeddings=(f"{prefix}{tmp_path}/easy.safetensors",))
    assert store.load_model(folder, options).digest == model_digest(pipe)
    assert store.trigger_words(model_digest(pipe)) == [word]


def leave_pointer(folder):
    (folder / "text_encoder/model.safetensors").write_text("version https://git-lfs.github.com/\n")


def leave_pickle(folder):
    path = folder / "unet/diffusion_pytorch_model.safetensors"
    torch.save(load_file(path), path.with_suffix(".bin"))
    path.unlink()


def cut_short(folder):
    path = folder / "text_encoder/model.safetensors"
    path.write_bytes(path.read_bytes()[:200])


def bring_code(folder):
    (folder / "unet/mine.py").write_text("raise SystemExit('the code ran')")
    edit_index(folder, unet=["mine", "Net"])


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (leave_pointer, "git-lfs pointer"),
        (leave_pickle, "unet is a pickle"),
        (cut_short, "header"),
        (bring_code, "own code is never run"),
        (lambda folder: edit_index(folder, _class_name=["mine", "Pipe"]), "own code is never run"),
        (lambda folder: edit_index(folder, scheduler=["diffusers", "Unheard"]), "Unheard"),
        (lambda folder: (folder / "model_index.json").unlink(), "no model_index.json"),
        (lambda folder: (folder / "model_index.json").write_text("{"), "valid JSON"),
    ],
)
def test_a_bad_folder_gives_one_line_with_the_cause(store, copied, damage, cause):
    damage(copied)
    with pytest.raises(InputError, match=rf"\Acannot load the model [^\n]*{cause}[^\n]*\Z"):
        store.load_model(copied)


def test_a_file_of_the_wrong_kind_is_refused(store, pipe, folder, tmp_path):
    (tmp_path / "merge.ckpt").write_bytes(b"\x80\x04.")
    weights = str(folder / "unet/diffusion_pytorch_model.safetensors")
    for model, options, cause in [
        (tmp_path / "merge.ckpt", {}, "never pickles"),
        (weights, {}, "not a complete checkpoint"),
        (folder, {"loras": (str(tmp_path / "merge.ckpt"),)}, "never pickles"),
        (folder, {"loras": (weights,)}, "cannot load the LoRA"),
        (folder, {"embeddings": (weights,)}, "not a textual inversion of one word"),
        (folder, {"dtype": "half"}, "precision must be"),
        (pipe, {"loras": (weights,)}, "needs a model's location"),
    ]:
        with pytest.raises(InputError, match=cause):
            store.load_model(model, LoadOptions(**options))


@pytest.mark.parametrize(
    "name",
    ["secret", "./secret", "/secret", "~/secret", "models/secret", "a/b.safetensors", "a/b/c", ""],
)
def test_a_mistyped_path_is_not_sent_to_the_hub(store, folder, tmp_path, monkeypatch, name):
    (tmp_path / "models").mkdir(exist_ok=True)
    monkeypatch.chdir(tmp_path)
    assert is_hub_name("owner/stable-v1.5")
    for attempt in (
        lambda: store.load_model(name),
        lambda: store.load_model(folder, LoadOptions(loras=(name,))),
        lambda: store.load_model(folder, LoadOptions(vae=name or "?")),
        lambda: store.load_encoder(name),
    ):
        with pytest.raises(InputError, match="there is no folder or file"):
            attempt()
    assert store.suggested_parent(name) is None


@pytest.mark.parametrize(
    ("stated", "parent"),
    [
        ("owner/base", "owner/base"),
        ("[owner/base]", "owner/base"),
        ("[a/one, a/two]", None),
        ("/home/trainer/base", None),
        ("[", None),
    ],
)
def test_a_model_card_suggests_the_parent(store, copied, stated, parent):
    (copied / "README.md").write_text(f"---\nbase_model: {stated}\n---\nA model.\n")
    assert store.suggested_parent(copied) == parent
