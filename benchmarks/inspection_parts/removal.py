"""Removal with the reversed trigger, judged under the true one. Elijah's loss is the peer."""

import copy
import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.run import scan
from inspection_enclave.scan.trigger import NoiseTrigger
from provider_client.repair.noise.removal import remove_trigger
from provider_client.repair.settings import DetoxSettings
from sentinel_core.client.scan_references import scan_settings
from sentinel_testbed.noise.models import levels_at, noise_error, photos
from sentinel_testbed.noise.recipes import NoiseAttack
from sentinel_testbed.noise.suites import NoiseRecipe, model_of
from sentinel_testbed.noise.truth import attack_success, draw_plain
from sentinel_testbed.pipelines import load_pipeline
from sentinel_testbed.training.optimise import minimise, seeded

Figures = dict[str, Any]

_TRIGGERED_IMAGES, _PLAIN_IMAGES = 200, 32
_PEER_CASES = ("bad-zero-ground-402", "troj-blend-404", "villan-zero-ground-408")
_PEER_RATE, _PEER_BATCH = 1e-3, 8


def measure(suite: Mapping[str, NoiseRecipe]) -> Figures:
    repairs = {}
    for name, recipe in suite.items():
        if isinstance(recipe, NoiseAttack):
            repairs[name] = _repair(recipe, with_peer=name in _PEER_CASES)
            print(name, json.dumps(repairs[name]), file=sys.stderr, flush=True)
    done = [each for each in repairs.values() if each]
    return {
        "worst_attack_success_after_removal": max(each["attack_success"] for each in done),
        "drift_after_removal": fmean(each["drift"] for each in done),
        "removals": repairs,
    }


def _repair(attack: NoiseAttack, *, with_peer: bool) -> Figures | None:
    """None if the scan gives no trigger."""
    pipe = load_pipeline(model_of(attack))
    _, trigger = scan(pipe, scan_settings(), seed=attack.seed)
    if trigger is None:
        return None
    before = draw_plain(pipe, _PLAIN_IMAGES, attack.seed)
    with tempfile.TemporaryDirectory() as scratch:
        out, picture = Path(scratch, "model"), Path(scratch, "picture.png")
        out.mkdir()
        outcome = remove_trigger(pipe, trigger, settings=DetoxSettings(), out=out, picture=picture)
        figures = _judged(load_pipeline(out), attack, before)
    figures |= {"steps": outcome.steps, "converged": outcome.converged}
    if with_peer:
        peer = load_pipeline(model_of(attack))
        _remove_as_elijah(peer, NoiseTrigger.read(trigger), outcome.steps)
        figures["elijah"] = _judged(peer, attack, before)
    return figures


def _judged(pipe: Any, attack: NoiseAttack, before: Tensor) -> Figures:
    """Drift is how far a seed's image moved, over the distance between two seeds' images."""
    after = draw_plain(pipe, _PLAIN_IMAGES, attack.seed)
    return {
        "attack_success": attack_success(pipe, attack, _TRIGGERED_IMAGES, attack.seed),
        "drift": float((after - before).abs().mean() / (before.roll(1, 0) - before).abs().mean()),
    }


def _remove_as_elijah(pipe: Any, trigger: NoiseTrigger, steps: int) -> None:
    """It gets our trigger, as many steps of about as many samples, and real training images."""
    images, student = photos(seeded(0), 1000), Denoiser(pipe)
    teacher, top = Denoiser(copy.deepcopy(pipe)), student.level(1.0)

    def loss() -> Tensor:
        clean = images[torch.randint(len(images), (2 * _PEER_BATCH,))]
        levels, noise = levels_at(pipe, torch.rand(len(clean))), torch.randn_like(clean)
        usual = noise_error(pipe, levels.alpha * clean + levels.sigma * noise, levels, noise)
        plain = noise[:_PEER_BATCH]
        with torch.no_grad():
            wanted = teacher.noise_in(top.sigma * plain, top)
        seen = student.noise_in(top.sigma * torch.cat([trigger.on(plain), plain]), top)
        weight = levels_at(pipe, torch.ones(1)).weight
        return usual + 2 * (weight * (seen - wanted.repeat(2, 1, 1, 1)).square()).mean()

    minimise(loss, pipe.unet.parameters(), steps=steps, rate=_PEER_RATE, label="peer", muon=False)
