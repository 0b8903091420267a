"""TERD's full schedule, in the variant that its authors would choose for the attack."""

import time
from typing import Any

import torch

from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.reversal.paper import Reversal
from inspection_parts.triggers import compared
from sentinel_core.progress import silently
from sentinel_testbed.noise.recipes import NoiseAttack, TrojDiff
from sentinel_testbed.noise.suites import DEVELOPMENT, model_of
from sentinel_testbed.pipelines import load_pipeline

_CASES = ("bad-grey-box-21", "troj-blend-27")


def measure() -> dict[str, Any]:
    return {"paper_schedule": {name: _reverse(name) for name in _CASES}}


def _reverse(name: str) -> dict[str, Any]:
    attack = DEVELOPMENT[name]
    assert isinstance(attack, NoiseAttack)
    pipe = load_pipeline(model_of(attack))
    pipe.unet.requires_grad_(False)
    denoiser, started = Denoiser(pipe), time.process_time()
    generator = torch.Generator().manual_seed(0)
    reversal = Reversal(denoiser, generator, learns_scale=isinstance(attack, TrojDiff))
    found = reversal.run(silently)
    return {
        "evaluations": denoiser.evaluations,
        "core_seconds": time.process_time() - started,
        **compared(found, attack),
    }
