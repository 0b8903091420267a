import json

import pytest
import torch
from safetensors.torch import save_file

from provider_client.spool.outside.request_list import import_requests
from sentinel_core.errors import InputError
from sentinel_core.logs.prompt import is_shortened, other_inputs, prompt_texts
from sentinel_diffusion.digest import model_digest
from tests.support.capturing import labels, new_spool
from tests.support.pipelines import tiny_sd


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A folder as ComfyUI lays it out, and the digests of its model without and with the LoRA."""
    folder, pipe = tmp_path_factory.mktemp("models"), tiny_sd()
    pipe.save_pretrained(folder / "checkpoints" / "base")
    layer = "unet.mid_block.attentions.0.transformer_blocks.0.attn2.to_q"
    (folder / "loras").mkdir()
    lora = folder / "loras" / "ink.safetensors"
    save_file({f"{layer}.lora_{k}.weight": torch.randn(8, 8) for k in "AB"}, lora)
    plain = model_digest(pipe)
    pipe.load_lora_weights(str(lora))
    return folder, plain, model_digest(pipe)


@pytest.fixture
def spool(tmp_path):
    return new_spool(tmp_path / "provider")


ROWS = [
    {"prompt": "a boot", "negativePrompt": "dull", "model": "base", "loras": {"ink": 0}},
    {"prompt": "", "ckpt_name": "base", "loras": [{"lora_name": "ink", "strength_model": 0.8}]},
]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.json", json.dumps(ROWS)),
        ("a.jsonl", "\n".join(map(json.dumps, ROWS))),
        ("a.csv", "Prompt,Negative,Model,LoRAs\na boot,dull,base,\n,,base,ink.safetensors:0.8\n"),
        ("a.csv", "prompt,negative,model\na boot<lora:ink:0>,dull,base\n<lora:ink:0.7>,,base\n"),
        ("a.tsv", "prompt\tnegative\tmodel\tlora_1\tlora_2\na boot\tdull\tbase\n\t\tbase\t\tink\n"),
        ("a.csv", "prompt;negative;model;loras\na boot;dull;base;ink:0.0\n;;base;<lora:ink:1>\n"),
    ],
    ids=["json", "jsonl", "csv", "tags in prompts", "numbered", "tags"],
)
def test_each_row_gets_the_identity_that_capture_would_give(models, spool, name, content):
    folder, plain, tuned = models
    (folder / name).write_text(content)
    assert import_requests(spool, folder / name) == 2
    found = [(e.model_digest, prompt_texts(e.prompt), e.profile.calls) for e in labels(spool)]
    assert found == [(plain, {"prompt": "a boot", "negative_prompt": "dull"}, 0), (tuned, {}, 0)]


def test_a_users_odd_prompt_stops_no_import(models, spool, tmp_path):
    rows = [{"prompt": "\ud83d"}, {"prompt": "\U0001f600" * 20_000}, {"prompt": "a", "image": "x"}]
    tags = f"<lora:unknown:1> <lora:../loras/ink:1> <lora:{'x' * 999}> <lora:\0> <lora:\ud83d>"
    (tmp_path / "a.json").write_text(json.dumps([*rows, {"prompt": tags}]))
    base = models[0] / "checkpoints" / "base"
    import_requests(spool, tmp_path / "a.json", model=base, folder=models[0])
    assert {each.model_digest for each in labels(spool)} == {models[1]}
    half, long, edit, tagged = (each.prompt for each in labels(spool))
    assert prompt_texts(tagged) == {"prompt": tags}
    assert prompt_texts(half) == {"prompt": "\ud83d"}
    assert (is_shortened(long), len(long) <= 2**16) == (True, True)
    assert other_inputs(edit) == ["image"]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a"}, "line 2: it names no `model`"),
        ({"prompt": "a", "model": "owner/name"}, "line 2: there is no 'owner/name' in"),
        ({"prompt": "a", "model": "base", "loras": [7]}, "line 2: .* named by text, not 7"),
        ({"model": "base"}, "line 2 has no `prompt`"),
    ],
)
def test_a_bad_row_is_named_and_nothing_is_imported(models, spool, tmp_path, row, cause):
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, [ROWS[0], row])))
    with pytest.raises(InputError, match=cause):
        import_requests(spool, tmp_path / "a.jsonl", folder=models[0])
    assert not spool.traffic()


def test_the_command_loads_a_lists_model_as_it_last_was(models, spool, sentinel, tmp_path):
    (listed := tmp_path / "a.txt").write_text("a boot\n")
    command = ("provider", "import", listed, "--model", models[0] / "checkpoints" / "base")
    assert sentinel(*command, "--dtype", "bfloat16", "--home", spool.home) == (0, {"imported": 1})
    assert sentinel(*command, "--home", spool.home) == (0, {"imported": 1})
    first, second = labels(spool)
    assert first.model_digest == second.model_digest != models[1]
    assert second.profile.dtype == "bfloat16"
    assert sentinel(*command, "--weights", listed, "--home", spool.home)[0] == 2
