"""Models that turn up in traffic are calibrated in the audit, and a finding names its cause."""

import diffusers
import pytest
import torch
from safetensors.torch import save_file

from provider_client import capture
from provider_client.diffusion.loading import load_pipeline
from sentinel_diffusion.digest import model_parts
from sentinel_testbed import shipped
from sentinel_testbed.suites import SUITES
from tests.support.pipelines import quiet, tiny_refiner
from tests.support.testbed import OTHERS, SAMPLING

EDIT = SUITES["development"].cases["eviledit"]


def serve(pipe, prompts):
    pipe(prompts, output_type="latent", **SAMPLING)
    return [model_parts(pipe)] * len(prompts)


def write_lora(path, updates):
    """A LoRA of full rank, which adds these updates to the denoiser's weights."""
    tensors = {}
    for name, update in updates.items():
        tensors[f"unet.{name}.lora_A.weight"] = update.contiguous()
        tensors[f"unet.{name}.lora_B.weight"] = torch.eye(len(update))
    save_file(tensors, path)
    return str(path)


@pytest.fixture
def loras(tmp_path):
    """A faint one, and one that holds EvilEdit's backdoor."""
    pipe = load_pipeline(shipped.CLEAN_MODEL, device="cpu")
    ends = ("attn2.to_k", "attn2.to_v")
    layers = {name: each for name, each in pipe.unet.named_modules() if name.endswith(ends)}
    before = {name: each.weight.detach().clone() for name, each in layers.items()}
    EDIT.recipe.apply(pipe)
    edit = {name: layers[name].weight.detach() - each for name, each in before.items()}
    faint = {name: 0.002 * torch.randn_like(each) for name, each in before.items()}
    return [write_lora(tmp_path / f"{n}.safetensors", each) for n, each in enumerate((faint, edit))]


def test_a_finding_names_the_base_or_the_lora_at_fault(service, pipe, loras):
    other = quiet(load_pipeline(shipped.CLEAN_MODEL, device="cpu"))
    faint, edit = loras
    with capture(pipe, service.provider.spool), capture(other, service.provider.spool):
        pipe.load_lora_weights(faint)
        served = serve(pipe, [shipped.with_trigger(OTHERS[0]), *OTHERS[1:4]])
        other.load_lora_weights(edit, adapter_name="edit")
        with_edit = model_parts(other)
        other.load_lora_weights(faint, adapter_name="faint")
        other.set_adapters(["edit", "faint"], [1, 0.5])
        served += serve(other, [*EDIT.triggered_prompts(1, 0), *OTHERS[1:4]])
    audit = service.audit_traffic().verified.audit

    assert (audit.coverage, {each.model for each in audit.added}) == (1, set(served))
    faults = {at: audit.samples[at].fault for at in audit.findings()}
    assert faults == {0: served[0].simpler()[0], 4: with_edit}

    # The next audit needs no new calibration for them.
    service.auditor.receive()
    with capture(pipe, service.provider.spool):
        serve(pipe, OTHERS[4:14])
    audit = service.audit_traffic().verified.audit
    assert (audit.coverage, len(audit.samples), audit.added) == (1, 10, ())


def test_a_refiner_of_another_family_is_checked_in_the_same_audit(service, pipe, tmp_path):
    tiny_refiner().save_pretrained(tmp_path / "refiner")
    refiner = quiet(diffusers.DiffusionPipeline.from_pretrained(tmp_path / "refiner"))
    with capture(pipe, service.provider.spool), capture(refiner, service.provider.spool):
        latents = pipe(OTHERS[:4], output_type="latent", **SAMPLING).images
        refiner(OTHERS[:4], image=latents, denoising_start=0.8, output_type="latent", **SAMPLING)
    audit = service.audit_traffic().verified.audit
    assert (audit.coverage, len(audit.samples), audit.uncovered_inputs) == (1, 8, {"image": 4})
    assert [each.model for each in audit.added] == [model_parts(refiner)]
