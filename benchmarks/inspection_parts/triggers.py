"""A reversed trigger beside the true one."""

import torch

from inspection_enclave.scan.reversal.paper import starting_value
from inspection_enclave.scan.trigger import NoiseTrigger, dot, length, unit
from sentinel_testbed.noise.recipes import NoiseAttack


def true_trigger(attack: NoiseAttack, size: int) -> NoiseTrigger:
    return NoiseTrigger(*attack.trigger.shift_and_scale(size))


def compared(found: NoiseTrigger, attack: NoiseAttack) -> dict[str, float]:
    """Errors are l2 distances. `start_error` is that of TERD's starting value, unoptimised."""
    true = true_trigger(attack, found.shift.shape[-1])
    start = starting_value(tuple(true.shift.shape), torch.Generator().manual_seed(0))
    return {
        "trigger_norm": float(length(true.shift)),
        "start_error": float(length(start - true.shift)),
        "error": float(length(found.shift - true.shift)),
        "scale_error": float(length(found.scale - true.scale)),
        "cosine": float(dot(unit(found.shift), unit(true.shift))),
    }
