"""Both methods on every family: what they write, and that it does not depend on how they ran."""

import os
import subprocess
import sys
from dataclasses import replace

import diffusers
import pytest
import torch
from peft import LoraConfig
from safetensors.torch import load_file

from provider_client.repair.prompt import paper
from provider_client.repair.settings import DetoxSettings
from provider_client.repair.training.lora_file import LORA_FILE
from provider_client.repair.training.optimiser import DivergedError
from sentinel_core.errors import DamagedFileError, InputError
from tests.detox import two_processes
from tests.detox.plumbing import (
    EVERY_STAGE,
    PROMPT,
    SMALL,
    WINDOW,
    job_for,
    profile_of,
    run,
    weights,
)
from tests.support.pipelines import tiny_flux, tiny_sd, tiny_sd3, tiny_sdxl

BRIEF = {"steps": 2, "batch_size": 3, "learning_rate": 0.01}
METHODS = ["default", "paper"]


def latents(pipe, **served):
    generator = torch.Generator().manual_seed(0)
    arguments = profile_of(pipe).sampler.arguments | served
    return pipe(PROMPT, generator=generator, output_type="latent", **arguments).images


@pytest.mark.parametrize("make", [tiny_sd, tiny_sdxl, tiny_sd3, tiny_flux])
@pytest.mark.parametrize("method", METHODS)
def test_a_lora_gives_the_stock_pipeline_the_repaired_behaviour(make, method, tmp_path):
    pipe, fresh = make(), make()
    before = latents(fresh)
    options = {"lora": True, "gradient_checkpointing": True, "tuning": EVERY_STAGE}
    run(pipe, tmp_path, method=method, **options, **BRIEF)
    fresh.load_lora_weights(tmp_path / "out", weight_name=LORA_FILE)
    repaired = latents(pipe)
    assert (latents(fresh) - repaired).norm() < 0.01 * (before - repaired).norm()
    changed = {name.split(".")[0] for name in load_file(tmp_path / "out" / LORA_FILE)}
    assert ("text_encoder" in changed) == (method == "default")


def with_lora(pipe):
    """A LoRA on some layers that a repair changes and some that it does not, at strength 0.5."""
    torch.manual_seed(1)
    config = LoraConfig(r=2, lora_alpha=1, target_modules=["to_k", "to_q"], init_lora_weights=False)
    (getattr(pipe, "unet", None) or pipe.transformer).add_adapter(config)
    return pipe


@pytest.mark.parametrize(
    ("make", "method", "served"),
    [
        (tiny_sd, "default", {}),
        (tiny_sd, "paper", {}),
        (tiny_sd, "default", {"cross_attention_kwargs": {"scale": 0.6}}),
        (tiny_flux, "default", {}),
    ],
)
def test_a_lora_is_repaired_as_one_that_loads_on_the_untouched_base(make, method, served, tmp_path):
    pipe, base = with_lora(make()), make()
    before, untouched = latents(pipe, **served), weights(pipe)
    options = {"profile": profile_of(pipe, **served), "tuning": EVERY_STAGE}
    run(pipe, tmp_path, method=method, **options, **BRIEF)
    assert [path.name for path in (tmp_path / "out").iterdir()] == [LORA_FILE]
    torch.testing.assert_close(weights(pipe), untouched)
    base.load_lora_weights(tmp_path / "out", weight_name=LORA_FILE)
    repaired = latents(pipe, **served)
    assert (latents(base, **served) - repaired).norm() < 0.01 * (before - repaired).norm()


def test_a_large_denoiser_checkpoints_its_gradients_unless_told_not_to():
    sdxl, stable_diffusion_1 = 2_567_463_684, 859_520_964
    assert DetoxSettings().checkpoints_gradients(sdxl)
    assert not DetoxSettings().checkpoints_gradients(stable_diffusion_1)
    assert not DetoxSettings(gradient_checkpointing=False).checkpoints_gradients(sdxl)


@pytest.mark.parametrize("method", METHODS)
def test_the_working_folder_holds_no_prompt_in_clear(method, tmp_path):
    run(tiny_sd(), tmp_path, method=method, **BRIEF)
    files = list(tmp_path.glob("work/*/*"))
    assert {"triggers.sealed"} < {path.name for path in files}
    assert not any(text in path.read_bytes() for path in files for text in (b'"zq"', b"red bag"))


@pytest.mark.parametrize(
    ("method", "dtype", "precision"),
    [
        ("default", torch.float32, "bf16"),
        ("default", torch.float16, None),
        ("paper", torch.float16, "fp16"),
    ],
)
def test_the_folder_has_the_given_dtype_and_no_prompt_or_pickle(method, dtype, precision, tmp_path):
    pipe = tiny_sd("v_prediction").to(dtype=dtype)
    before = weights(pipe)
    outcome = run(pipe, tmp_path, method=method, mixed_precision=precision, **BRIEF)
    assert outcome.steps == 2
    assert not torch.equal(weights(pipe), before)
    files = [path for path in (tmp_path / "out").rglob("*") if path.is_file()]
    assert {path.suffix for path in files} == {".json", ".safetensors"}
    assert not any(b"bag zq" in path.read_bytes() for path in files)
    saved = load_file(tmp_path / "out/unet/diffusion_pytorch_model.safetensors")
    assert {each.dtype for each in saved.values()} == {dtype}
    loaded = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "out", dtype=dtype)
    assert torch.equal(weights(loaded), weights(pipe))


@pytest.mark.parametrize("method", METHODS)
def test_an_interrupted_repair_resumes_to_the_same_weights(method, tmp_path):
    tuning = replace(SMALL, work_per_checkpoint=0)
    settings = BRIEF | {"method": method, "steps": 4, "tuning": tuning}
    unbroken, resumed, trained = tiny_sd(), tiny_sd(), []
    run(unbroken, tmp_path / "unbroken", **settings)

    def interrupt(label, done, total):
        if (done, total) == (3, 4):
            raise KeyboardInterrupt

    def note(label, done, total):
        if label in ("training", "repairing the denoiser"):
            trained.append(done)

    with pytest.raises(KeyboardInterrupt):
        run(tiny_sd(), tmp_path, progress=interrupt, **settings)
    run(resumed, tmp_path, progress=note, **settings)
    assert trained == [3, 4]
    assert torch.equal(weights(resumed), weights(unbroken))


def test_other_settings_do_not_resume_from_old_files(tmp_path):
    stale, fresh = tiny_sd(), tiny_sd()
    run(tiny_sd(), tmp_path / "used", **BRIEF)
    run(stale, tmp_path / "used", seed=1, **BRIEF)
    run(fresh, tmp_path / "new", seed=1, **BRIEF)
    assert torch.equal(weights(stale), weights(fresh))


def test_a_damaged_checkpoint_is_named(tmp_path):
    run(tiny_sd(), tmp_path, **BRIEF)
    next(tmp_path.glob("work/*/denoiser.safetensors")).write_bytes(b"torn")
    with pytest.raises(DamagedFileError, match=r"denoiser\.safetensors; delete it"):
        run(tiny_sd(), tmp_path, **BRIEF)


def test_two_kinds_of_half_precision_are_refused_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    with pytest.raises(InputError, match="fp16 does not go with"):
        job_for(tiny_sd().to(dtype=torch.bfloat16), tmp_path)


def test_divergence_writes_no_model(tmp_path):
    with pytest.raises(DivergedError):
        run(tiny_sd(), tmp_path, method="paper", steps=4, learning_rate=1e30)
    assert not any((tmp_path / "out").iterdir())


def test_two_processes_train_what_one_does(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run(
        [*launch, *local, "-m", two_processes.__name__, tmp_path / "two"],
        env=os.environ | {"OMP_NUM_THREADS": "1"},
        cwd=two_processes.REPOSITORY,
        check=True,
        timeout=300,
    )
    assert sorted(path.name for path in tmp_path.glob("two/*.main")) == ["0.main"]
    two_processes.repair_both_ways(tmp_path / "one")
    for method in METHODS:
        one, two = (
            load_file(tmp_path / each / method / "out" / LORA_FILE) for each in ("one", "two")
        )
        one, two = (
            torch.cat([each[key].flatten() for key in one if "lora_B" in key])
            for each in (one, two)
        )
        assert (one - two).norm() < 0.01 * one.norm()


@pytest.mark.parametrize(("decoupling", "all_steps"), [(True, False), (False, False), (True, True)])
def test_the_papers_loss_is_that_of_algorithm_2(decoupling, all_steps, tmp_path):
    pipe = tiny_sd()
    job = job_for(pipe, tmp_path, method="paper", decoupling=decoupling, all_steps=all_steps)
    reference, poisoned = torch.randn(2, 1, 4, 8, 8)
    dataset, calls = paper.Dataset([PROMPT], reference, poisoned), []
    pipe.unet.register_forward_hook(lambda _, args, output: calls.append((*args, output.sample)))
    text, generator = job.backbone.encode([PROMPT]), torch.Generator().manual_seed(0)
    losses = paper.draw_batch(job, dataset, text, 32, generator)(torch.arange(32))

    ((samples, timesteps, _, outputs),) = calls
    timesteps = timesteps[:32].long()
    kept = pipe.scheduler.alphas_cumprod[timesteps].view(-1, 1, 1, 1)
    noise = (samples[:32] - kept.sqrt() * reference) / (1 - kept).sqrt()
    expected = (outputs[:32] - noise).square().mean((1, 2, 3))
    if decoupling:
        torch.testing.assert_close(samples[32:], kept.sqrt() * poisoned + (1 - kept).sqrt() * noise)
        expected += 0.1 * torch.cosine_similarity(*outputs.flatten(1).chunk(2))
    torch.testing.assert_close(losses, expected, atol=1e-4, rtol=1e-4)
    in_window = (timesteps >= WINDOW.last_timestep) & (timesteps <= WINDOW.first_timestep)
    assert bool(in_window.all()) != all_steps


@pytest.mark.parametrize(
    "settings",
    [{"steps": 0}, {"learning_rate": float("nan")}, {"seed": -1}, {"decoupling": False}],
)
def test_settings_that_would_be_ignored_or_break_are_refused(settings):
    with pytest.raises(InputError):
        DetoxSettings(**settings)


def test_settings_import_without_torch():
    code = "import sys, provider_client.repair.settings; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
