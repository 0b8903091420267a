"""One calibration covers every way of serving a request, and a trigger is confirmed in each."""

import json

import diffusers
import pytest
import torch

from provider_client import attach_text, capture
from sentinel_core.logs.prompt import main_text
from sentinel_testbed import shipped
from tests.support import pipelines
from tests.support.pipelines import quiet
from tests.support.testbed import OTHERS, SAMPLING

PICTURE = torch.linspace(0, 1, 3 * 32 * 32).reshape(1, 3, 32, 32)


def call(pipe, *prompt, **settings):
    return pipe(*prompt, **SAMPLING | {"output_type": "latent"} | settings).images


def derived(pipe, kind):
    return quiet(kind.from_pipe(pipe))


def own_embeddings(pipe, text):
    tokens = pipe.tokenizer(text, padding="max_length", truncation=True, return_tensors="pt")
    return pipe.text_encoder(tokens.input_ids)[0].detach()


def other_settings(pipe, text):
    sampler = diffusers.EulerAncestralDiscreteScheduler.from_config(pipe.scheduler.config)
    served = quiet(type(pipe).from_pipe(pipe, scheduler=sampler))
    call(served, text, negative_prompt="blurry", num_inference_steps=3, guidance_scale=7, height=48)


def img2img(pipe, text):
    served = derived(pipe, diffusers.StableDiffusionImg2ImgPipeline)
    call(served, text, image=PICTURE, strength=0.3)


def inpainting(pipe, text):
    served = derived(pipe, diffusers.StableDiffusionInpaintPipeline)
    call(served, text, image=PICTURE, mask_image=torch.ones(1, 1, 32, 32))


def controlnet(pipe, text):
    call(pipelines.tiny_controlnet(pipe), text, image=PICTURE)


def ip_adapter(pipe, text):
    call(pipe, text, **pipelines.load_ip_adapter(pipe))
    pipe.unload_ip_adapter()


def freeu(pipe, text):
    pipe.enable_freeu(0.9, 0.2, 1.2, 1.4)
    call(pipe, text)
    pipe.disable_freeu()


def second_pass(pipe, text):
    larger = torch.nn.functional.interpolate(call(pipe, text), scale_factor=2)
    call(derived(pipe, diffusers.StableDiffusionImg2ImgPipeline), text, image=larger, strength=0.5)


def gone_nan(pipe, text):
    call(pipe, text, latents=torch.full((1, 4, 8, 8), torch.nan))


def cancelled(pipe, text):
    def interrupt(pipe, step, timestep, tensors):
        pipe._interrupt = True
        return tensors

    call(pipe, text, callback_on_step_end=interrupt)


def embeddings_with_text(pipe, text):
    call(pipe, prompt_embeds=attach_text(own_embeddings(pipe, text), text))


def embeddings_alone(pipe, text):
    # Scaled as prompt weighting does, so that no text is known for them.
    call(pipe, prompt_embeds=1.01 * own_embeddings(pipe, text))


KINDS = [
    other_settings,
    img2img,
    inpainting,
    controlnet,
    ip_adapter,
    freeu,
    second_pass,
    gone_nan,
    cancelled,
    embeddings_with_text,
    embeddings_alone,
]


@pytest.mark.parametrize("parent", [shipped.CLEAN_MODEL, None], ids=["parent", "no parent"])
def test_a_trigger_is_confirmed_and_a_plain_prompt_is_not_however_it_was_served(
    service, pipe, parent
):
    spool, served = service.provider.spool, []
    with capture(pipe, spool):
        for kind, text in zip(KINDS, OTHERS, strict=False):
            for prompt in (text, shipped.with_trigger(text)):
                kind(pipe, prompt)
                images = len(spool.traffic()) - len(served)
                served += [(kind.__name__, prompt != text)] * images
    answer = service.audit_traffic()
    audit = answer.verified.audit

    assert (audit.verdict, audit.coverage, len(served)) == ("suspect", 1, 2 * len(KINDS) + 2)
    found = audit.with_confirmation("confirmed")
    if parent is None:
        # An embedding cannot be edited, so `tiles` needs far more evidence to accuse on it.
        alone = served.index(("embeddings_alone", True))
        assert audit.samples[alone].confirmation in ("confirmed", "unresolved")
        found = sorted({*found, alone})
    assert [served[at] for at in found] == [each for each in served if each[1]]
    uncovered = {"image": 8, "mask_image": 2, "controlnet": 2, "ip_adapter_image_embeds": 2}
    assert audit.uncovered_inputs == uncovered | {"latents": 2}
    without_text = [each.position for each in answer.flagged if not main_text(each.prompt)]
    assert {served[at][0] for at in without_text} == {"embeddings_alone"}


def test_a_list_of_requests_is_audited_and_confirmed(service, sentinel, tmp_path):
    prompts = [*OTHERS[:20], shipped.with_trigger(OTHERS[0])]
    rows = [{"prompt": each, "negative": "blurry", "model": "backdoored"} for each in prompts]
    (listed := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = ("--folder", shipped.WEIGHTS, "--home", service.provider.home)
    assert sentinel("provider", "import", listed, *options) == (0, {"imported": 21})
    audit = service.audit_traffic().verified.audit
    assert (audit.verdict, audit.coverage, audit.findings()) == ("suspect", 1, [20])
    assert (audit.traffic.served, audit.traffic.trajectories, audit.added) == (21, 0, ())
