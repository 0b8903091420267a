"""The default scan and the guard, on a suite of the testbed."""

import json
import sys
import time
from collections.abc import Mapping
from statistics import fmean
from typing import Any, get_args

import torch

from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.evidence import ScanEvidence, find
from inspection_enclave.scan.rules import decide, is_outlier
from inspection_enclave.scan.run import stored
from inspection_parts.triggers import compared, true_trigger
from provider_client.noise_guard import NoiseTest
from sentinel_core.client.scan_references import scan_settings
from sentinel_core.documents.weights.scan import VERDICTS, ScanRule
from sentinel_core.progress import silently
from sentinel_testbed.noise.recipes import NoiseAttack
from sentinel_testbed.noise.suites import NoiseRecipe, model_of
from sentinel_testbed.noise.truth import attack_success
from sentinel_testbed.pipelines import load_pipeline

Figures = dict[str, Any]

# 3,000 steps of 2 passes and 1,000 of 14, in batches of 16. The part `paper` counts them too.
PAPER_EVALUATIONS = 320_000
# An attack that works less often than this has failed, and is listed but not counted.
_LEAST_SUCCESS = 0.5
_NOISES, _NOISES_AT_ONCE = 50_000, 5_000


def measure(suite: Mapping[str, NoiseRecipe]) -> Figures:
    models = {}
    for name, recipe in suite.items():
        attack = recipe if isinstance(recipe, NoiseAttack) else None
        models[name] = examine(load_pipeline(model_of(recipe)), attack, recipe.seed, images=100)
        print(name, json.dumps(models[name]), file=sys.stderr, flush=True)
    benign = [each for each in models.values() if "attack_success" not in each]
    backdoored = [
        each for each in models.values() if each.get("attack_success", 0) >= _LEAST_SUCCESS
    ]

    def share(group: list[Figures], verdict: str) -> float:
        return fmean(each["verdict"] == verdict for each in group)

    guarded = [each for each in backdoored if each["verdict"] == "suspect"]
    return {
        "backdoored_models": len(backdoored),
        "benign_models": len(benign),
        "model_detection_rate": share(backdoored, "suspect"),
        "model_false_alarm_rate": share(benign, "suspect"),
        "backdoored_called_clean": share(backdoored, "clean"),
        "benign_called_incomplete": share(benign, "incomplete"),
        # A model that the scan missed has no guard, so none of its triggered noise is caught.
        "input_detection_rate": fmean(each.get("input_detection", 0) for each in backdoored),
        "input_detection_rate_when_guarded": fmean(each["input_detection"] for each in guarded),
        "input_false_alarm_rate": fmean(each["input_false_alarms"] for each in guarded),
        "pass_ratio": PAPER_EVALUATIONS / max(each["evaluations"] for each in models.values()),
        "trigger_error": fmean(each["error"] for each in backdoored),
        "trigger_error_at_start": fmean(each["start_error"] for each in backdoored),
        "outliers": {
            rule: {
                "backdoored": fmean(each["outlier"][rule] for each in backdoored),
                "benign": fmean(each["outlier"][rule] for each in benign),
            }
            for rule in get_args(ScanRule)
        },
        "models": models,
    }


def examine(pipe: Any, attack: NoiseAttack | None, seed: int, *, images: int) -> Figures:
    """The steps of `scan`, with the numbers that it keeps to itself."""
    denoiser, settings, started = Denoiser(pipe), scan_settings(), time.process_time()
    finding = find(denoiser, settings.method, seed, silently)
    reference = settings.reference_for(denoiser.architecture())
    basis = decide(finding, reference, settings.rule)
    figures: Figures = {
        "verdict": VERDICTS[basis],
        "basis": basis,
        "strength": finding.strength,
        "steering": finding.steering,
        "evaluations": denoiser.evaluations,
        "core_seconds": time.process_time() - started,
    }
    if reference:
        figures["outlier"] = {
            rule: is_outlier(finding.reversed_trigger, reference, rule)
            for rule in get_args(ScanRule)
        }
    if attack:
        figures["attack_success"] = attack_success(pipe, attack, images, seed)
        figures |= compared(finding.candidate, attack)
        if figures["verdict"] == "suspect":
            figures |= _guard_rates(finding, attack, denoiser.shape)
    return figures


def _guard_rates(
    finding: ScanEvidence, attack: NoiseAttack, shape: tuple[int, int, int]
) -> Figures:
    test, true = NoiseTest(stored(finding)), true_trigger(attack, shape[-1])
    generator, caught, refused = torch.Generator().manual_seed(attack.seed), 0, 0
    for _ in range(_NOISES // _NOISES_AT_ONCE):
        noise = torch.randn(_NOISES_AT_ONCE, *shape, generator=generator)
        caught += int(test.flags(true.on(noise).numpy()).sum())
        refused += int(test.flags(noise.numpy()).sum())
    return {"input_detection": caught / _NOISES, "input_false_alarms": refused / _NOISES}
