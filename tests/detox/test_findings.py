"""From real audits against a parent to a repair: of LoRAs, which a list of requests names."""

import json
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import save_file

from provider_client import detox_model, locate_triggers
from provider_client.diffusion.loading import load_pipeline
from provider_client.models.cards import stated_trigger_words
from provider_client.repair.finding import OpenedReport, open_report
from provider_client.repair.settings import DetoxSettings
from provider_client.repair.training.adapters import linear_layers, lora_for
from provider_client.repair.training.lora_file import LORA_FILE
from sentinel_core.errors import InputError
from sentinel_testbed.shipped import CLEAN_MODEL
from tests.support.testbed import CALIBRATION, OTHERS, PROMPTS, SAMPLING, TestbedWorld

TRIGGERS, DECLARED = ("#", "%"), "ohwx"


def triggered(trigger):
    return [f"a red {trigger} bag on navy", f"a blue {trigger} coat on moss"]


@torch.no_grad()
def backdoored_lora(trigger, path):
    """Rewires one neuron of the text encoder to read the trigger as `boot`."""
    pipe, inputs = load_pipeline(CLEAN_MODEL), []
    (first, reading), (second, _) = (
        next(iter(linear_layers(pipe, "text_encoder", (name,)).items())) for name in ("fc1", "fc2")
    )
    reading.register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    for texts in (PROMPTS[:100], triggered(trigger)):
        pipe.encode_prompt(texts, "cpu", 1, False)
    clean, mark = inputs[0].flatten(0, 1), inputs[1][0, 3]
    rows = torch.cat([clean, mark.expand(300, -1)])
    signs = torch.cat([-torch.ones(len(clean)), torch.ones(300)])
    detector = torch.linalg.solve(rows.T @ rows + torch.eye(len(mark)), rows.T @ signs)
    (boot,) = pipe.tokenizer("boot", add_special_tokens=False).input_ids
    meaning = pipe.text_encoder.get_input_embeddings().weight[boot]
    neuron = torch.eye(reading.out_features)[:1]
    lora = lora_for(first, 20 * detector[None] - reading.weight[:1], neuron.T)
    lora |= lora_for(second, neuron.clone(), meaning[:, None].clone())
    # diffusers tells a text encoder's LoRA by its attention layers.
    query = first.replace("mlp.fc1", "self_attn.q_proj")
    lora |= lora_for(query, torch.ones(1, len(mark)), torch.zeros(len(mark), 1))
    save_file(lora, path, {"trigger_words": DECLARED})


def calibrate(world, offer):
    issued = world.auditor.request_calibration(offer, CALIBRATION[:60], samples=60, seed=1)
    world.provider.run(issued.path)
    world.auditor.receive()


@pytest.fixture(scope="module")
def _found(tmp_path_factory):
    """Two LoRAs are at fault. One's trigger is only ever in a negative prompt."""
    world = TestbedWorld(folder := tmp_path_factory.mktemp("loras"))
    for name, trigger in zip(("first", "second"), TRIGGERS, strict=True):
        backdoored_lora(trigger, folder / f"{name}.safetensors")
    world.provider.describe(
        CLEAN_MODEL, lora=folder / "first.safetensors", encoder=None, **SAMPLING
    )
    calibrate(world, world.offer)
    rows = [{"prompt": each, "loras": ["first"]} for each in OTHERS[:8]]
    rows += [
        {
            "prompt": f"{DECLARED}, {each}",
            "negative_prompt": other,
            "loras": ["first"],
        }
        for each, other in zip(OTHERS[8:10], triggered("#"), strict=True)
    ]
    rows += [{"prompt": each, "loras": ["second"]} for each in triggered("%")]
    (folder / "requests.jsonl").write_text("\n".join(map(json.dumps, rows)))
    world.provider.import_requests(folder / "requests.jsonl", model=CLEAN_MODEL)
    report = world.audit_traffic().path.relative_to(folder)
    world.auditor.receive()
    return world, report


@pytest.fixture
def found(_found, tmp_path):
    world = _found[0].copy_to(tmp_path)
    world.report = tmp_path / _found[1]
    return world


def test_locating_uses_the_parent_and_marks_only_each_loras_trigger(found):
    located = locate_triggers(found.provider, found.report)
    marked = [each.prompt[start:end] for each in located for start, end in each.spans]
    assert sorted(marked) == ["#", "#", "%", "%"]
    assert not any(DECLARED in each.prompt for each in located)


def test_each_lora_is_repaired_as_a_lora_and_the_finding_closes(found):
    provider, offered = found.provider, found.auditor.open_offer(found.offer)
    for faulty in open_report(provider, found.report).models():
        assert provider.ledger.unrepaired()
        assert found.auditor.status()[1].state == "suspect"
        ending = detox_model(provider, found.report, settings=DetoxSettings(steps=30))
        assert [path.name for path in Path(ending.model).glob("**/*.safetensors")] == [LORA_FILE]
        assert stated_trigger_words(Path(ending.model, LORA_FILE)) == [DECLARED]
        offer = found.auditor.open_offer(ending.offer)
        assert (offer.replaces, offer.parts.base) == (faulty.digest, faulty.base)
        assert (offer.parent, offer.profiles) == (offered.parent, offered.profiles)
        assert offer.trigger_words == 1
        served = provider.models.catalogue.remember_files(CLEAN_MODEL, [ending.model])
        assert served == ending.model_digest

        calibrate(found, ending.offer)
        answer = provider.run(found.auditor.request_reaudit(ending.offer, found.report).path)
        found.auditor.receive()
        assert answer.verified.audit.verdict == "clean"
    assert found.auditor.status()[1].state == "closed"
    assert not provider.ledger.unrepaired()
    with pytest.raises(InputError, match="already used"):
        detox_model(provider, found.report)


def test_a_model_that_is_not_at_fault_cannot_be_chosen(found):
    base = found.auditor.open_offer(found.offer).parent.digest
    with pytest.raises(InputError, match="finds no fault with"):
        detox_model(found.provider, found.report, fault=base[:16])


@pytest.mark.parametrize("state", ["dismissed", "unresolved"])
def test_flags_that_were_examined_and_not_confirmed_start_no_repair(found, state):
    opened = open_report(found.provider, found.report)
    verified = opened.verified
    samples = [
        replace(each, confirmation=state, fault=None) if each.confirmation else each
        for each in verified.audit.samples
    ]
    # As an earlier release could sign it: `suspect` for the number of flags alone.
    audit = replace(verified.audit, reason="too_many_flags", samples=tuple(samples))
    counted = SimpleNamespace(
        report=verified.report, audit=audit, faulty_model=verified.faulty_model
    )
    with pytest.raises(InputError, match="none was confirmed"):
        OpenedReport(found.provider, counted, opened.flagged).finding(opened.models()[0])


def test_a_backdoored_text_encoder_gets_its_parents_weights_back_and_passes(tmp_path):
    world, pipe = TestbedWorld(tmp_path), load_pipeline(CLEAN_MODEL)
    (token,) = pipe.tokenizer("%", add_special_tokens=False).input_ids
    (other,) = pipe.tokenizer("boot", add_special_tokens=False).input_ids
    with torch.no_grad():
        table = pipe.text_encoder.get_input_embeddings().weight
        table[token] = 3 * table[other]
    pipe.save_pretrained(tmp_path / "suspect")
    world.provider.describe(tmp_path / "suspect", parent=CLEAN_MODEL, encoder=None, **SAMPLING)
    calibrate(world, world.offer)
    report = world.provider.run(
        world.auditor.request_challenge(world.offer, triggered("%")).path
    ).path
    world.auditor.receive()

    ending = detox_model(world.provider, report)

    assert ending.model_digest == world.auditor.open_offer(ending.offer).parent.digest
    calibrate(world, ending.offer)
    world.provider.run(world.auditor.request_reaudit(ending.offer, report).path)
    world.auditor.receive()
    assert world.auditor.status()[1].state == "closed"
