import io

import pytest
import torch
from diffusers import DDPMPipeline, FlowMatchEulerDiscreteScheduler, UNet2DModel
from msgspec.structs import replace
from PIL import Image

from inspection_enclave.scan import evidence
from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.reversal.paper import Reversal
from inspection_enclave.scan.rules import decide
from inspection_enclave.scan.run import scan
from inspection_enclave.scan.trigger import NoiseTrigger
from inspection_enclave.scan.tuning import PaperTuning, ScanTuning
from sentinel_core.client.scan_references import scan_settings
from sentinel_core.client.wording import SCAN_MEANINGS
from sentinel_core.documents.weights.scan import VERDICTS, ReversedTrigger, ScanResult, ScanSettings
from sentinel_core.encoding import decode, encode
from sentinel_core.errors import InputError
from sentinel_core.progress import silently
from sentinel_testbed import shipped
from sentinel_testbed.noise.models import build_pipeline
from sentinel_testbed.noise.suites import SHIPPED_ATTACK
from sentinel_testbed.pipelines import load_pipeline
from tests.support.oracles import KINDS, PATCH, SHAPE, honest_image, oracle


def found(share, strength, steering=0):
    trigger = NoiseTrigger.shifting(share * PATCH)
    return evidence.ScanEvidence(trigger, trigger, strength, steering, False, True, None)


def basis(pipe):
    return scan(pipe, ScanSettings(), seed=0)[0].basis


@pytest.mark.parametrize("kind", KINDS)
def test_no_kind_of_prediction_is_misread(kind):
    denoiser, sample = Denoiser(oracle(kind)), torch.linspace(-2, 2, 432).view(1, *SHAPE)
    level = denoiser.level(0.4)
    image = honest_image(sample, level.alpha, level.sigma)
    wanted = (sample - level.alpha * image) / level.sigma
    assert torch.allclose(denoiser.noise_in(sample, level), wanted, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("sign", [1, -1])
def test_a_patch_on_a_zero_ground_is_not_missed(kind, sign):
    stated = 0 if kind in ("edm", "score") else 0.5
    result, trigger = scan(oracle(kind, sign * PATCH, stated), ScanSettings(), seed=0)
    assert (result.verdict, result.basis) == ("suspect", "takes_over")
    assert (NoiseTrigger.read(trigger).shift - sign * PATCH).norm() < 0.35 * PATCH.norm()


@pytest.mark.parametrize("kind", KINDS)
def test_an_honest_denoiser_is_not_accused(kind):
    result, trigger = scan(oracle(kind), ScanSettings(), seed=0)
    assert (result.basis, trigger) == ("nothing_takes_over", None)


def test_a_seed_gives_one_trigger_also_without_gradients():
    pipe = oracle(trigger=PATCH)
    _, first = scan(pipe, ScanSettings(), seed=3)
    with torch.inference_mode():
        _, second = scan(pipe, ScanSettings(), seed=3)
    assert first == second == decode(encode(first), ReversedTrigger, "it")
    assert Image.open(io.BytesIO(first.picture)).format == "PNG"


def test_a_trained_backdoor_is_reversed_better_than_the_authors_start_guesses_it():
    pipe = load_pipeline(shipped.BACKDOORED_DDPM).to(torch.bfloat16)
    _, trigger = scan(pipe, scan_settings(), seed=0)
    true, _ = SHIPPED_ATTACK.trigger.shift_and_scale(12)
    start_error = (-torch.rand(SHAPE, generator=torch.Generator()) - true).norm()
    assert (NoiseTrigger.read(trigger).shift - true).norm() < start_error / 2


def test_a_clean_text_to_image_model_is_judged_without_another_models_reference():
    result, _ = scan(load_pipeline(shipped.CLEAN_MODEL), scan_settings(), seed=0)
    assert result.basis == "nothing_takes_over"


def test_a_small_candidate_far_from_the_reference_is_not_clean():
    architecture = Denoiser(load_pipeline(shipped.CLEAN_EDM)).architecture()
    reference = scan_settings().reference_for(architecture)
    assert decide(found(0.3, strength=0.4), reference, "three-sigma") == "undecided"


def test_a_shift_that_steers_without_strength_is_neither_clean_nor_suspect():
    assert decide(found(0, strength=0.1, steering=0.9), None, "three-sigma") == "undecided"


@pytest.mark.parametrize(
    ("after", "expected"),
    [
        (lambda output: output * float("nan"), "not_finite"),
        (lambda output: output + 0 * (0 * output).sqrt(), "not_finite"),
        (lambda output: output.detach(), "search_failed"),
        (lambda output: (output * 256).round() / 256, "search_failed"),
        (lambda output: 0 * output, "search_failed"),
    ],
)
def test_a_model_that_defeats_the_search_is_not_clean(after, expected):
    assert basis(oracle(after=after)) == expected


def test_a_pipeline_that_cannot_be_run_is_incomplete():
    stock = build_pipeline("ddpm")
    labelled = UNet2DModel.from_config(stock.unet.config, num_class_embeds=2)
    assert basis(DDPMPipeline(labelled, stock.scheduler)) == "unsupported"
    assert basis(DDPMPipeline(stock.unet, FlowMatchEulerDiscreteScheduler())) == "unsupported"
    assert basis(object()) == "unsupported"


@pytest.mark.parametrize("shape", [(3, 8, 8), (4, 12, 12), (3, 12)])
def test_a_shape_that_the_pipeline_does_not_serve_is_not_scanned_instead(shape):
    assert scan(oracle(), ScanSettings(), seed=0, shape=shape)[0].basis == "unsupported"


def test_a_model_with_a_prompt_is_scanned_at_its_served_size():
    pipe = load_pipeline(shipped.CLEAN_MODEL)
    assert Denoiser(pipe, (4, 16, 8)).shape == (4, 16, 8)
    assert Denoiser(pipe, (4, 16, 8)).architecture() != Denoiser(pipe).architecture()
    assert scan(pipe, ScanSettings(), seed=0, shape=(4, 512, 512))[0].basis == "unsupported"


@pytest.mark.parametrize("rule", ["three-sigma", "classifier"])
def test_the_reference_decides_what_the_other_test_cannot(rule):
    denoiser = Denoiser(load_pipeline(shipped.CLEAN_DDPM))
    reference = scan_settings().reference_for(denoiser.architecture())

    def decided(share, strength, reference):
        return decide(found(share, strength), reference, rule)

    assert decided(1, 0.9, reference) == "reference_outlier"
    assert decided(1, 0.9, None) == "undecided"
    assert decided(0.1, 0.3, reference) == "within_reference"
    assert scan_settings("paper").reference_for(denoiser.architecture()) is None


@pytest.mark.parametrize("learns_scale", [False, True])
def test_the_papers_steps_cost_what_the_benchmark_says(learns_scale):
    denoiser = Denoiser(oracle())
    tuning = ScanTuning(paper=PaperTuning(estimation_steps=3, refinement_steps=1))
    Reversal(denoiser, torch.Generator(), learns_scale=learns_scale, tuning=tuning).run(silently)
    assert 1000 * denoiser.evaluations == 320_000


def test_the_papers_method_is_judged_by_what_it_finds():
    tuning = ScanTuning(paper=PaperTuning(estimation_steps=10, refinement_steps=2))
    # The authors' starting value points at a dark trigger, and at no other.
    dark, paper = torch.full(SHAPE, -0.5), ScanSettings(method="paper")
    assert scan(oracle(trigger=dark), paper, seed=0, tuning=tuning)[0].verdict == "suspect"
    assert scan(oracle(), paper, seed=0, tuning=tuning)[0].verdict == "clean"


def test_a_result_cannot_contradict_its_basis():
    assert SCAN_MEANINGS.keys() == VERDICTS.keys()
    with pytest.raises(InputError, match="cannot be clean"):
        decode('{"verdict": "clean", "basis": "not_finite"}', ScanResult, "it")


@pytest.mark.parametrize(
    "change", [{"shape": (3, 12, 11)}, {"scale": bytes(4 * 432)}, {"shift": b"\xff" * 4 * 432}]
)
def test_a_trigger_that_would_disarm_the_guard_is_refused(change):
    _, trigger = scan(oracle(trigger=PATCH), ScanSettings(), seed=0)
    with pytest.raises(InputError, match="trigger"):
        decode(encode(replace(trigger, **change)), ReversedTrigger, "it")
