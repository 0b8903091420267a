"""Removes a trigger in the starting noise.

1. Train against the trigger that the scan reversed.
2. Scan again. If that finds something, add it to the triggers and go back to 1.
3. Write the model, and a picture of before and after.
"""

from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

import torch
from torch import Tensor

from inspection_enclave.scan import picture as pictures
from inspection_enclave.scan.denoiser import Denoiser, NotFiniteError
from inspection_enclave.scan.evidence import find
from inspection_enclave.scan.rules import decide
from inspection_enclave.scan.sampling import draw
from inspection_enclave.scan.trigger import NoiseTrigger
from provider_client.repair.noise.loss import RemovalLoss
from provider_client.repair.settings import DetoxSettings
from provider_client.repair.training.optimiser import DivergedError, Optimiser
from provider_client.repair.tuning import REMOVAL_TUNING, RemovalTuning
from sentinel_core.client.scan_references import scan_settings
from sentinel_core.documents.weights.scan import VERDICTS, ReversedTrigger
from sentinel_core.errors import InputError
from sentinel_core.progress import Progress, silently


@dataclass(frozen=True)
class RemovalResult:
    """How a removal ended. `converged` says that a new scan found the repaired model clean."""

    steps: int
    converged: bool


def remove_trigger(
    pipe: Any,
    trigger: ReversedTrigger,
    *,
    settings: DetoxSettings,
    out: Path,
    picture: Path,
    progress: Progress = silently,
    tuning: RemovalTuning = REMOVAL_TUNING,
) -> RemovalResult:
    """Repairs `pipe` in place, and writes it into the empty folder `out`."""
    if settings.method != "default" or settings.lora:
        raise InputError(
            "a trigger in the starting noise is removed by the default method, without a LoRA"
        )
    denoiser = Denoiser(pipe, trigger.shape)
    known, served_dtype = NoiseTrigger.read(trigger), pipe.unet.dtype
    try:
        before = _drawn(denoiser, known, tuning.images_shown)
        # Small updates would vanish in half-precision weights.
        pipe.unet.float()
        outcome = _train_until_clean(denoiser, known, settings, tuning, progress)
        torch.nn.Module.to(pipe.unet, served_dtype)
        after = _drawn(denoiser, known, tuning.images_shown)
    except NotFiniteError:
        raise DivergedError("training diverged; lower the learning rate") from None
    except torch.OutOfMemoryError:
        raise InputError(
            "out of device memory; use --gradient-checkpointing or --mixed-precision"
        ) from None
    rows = [
        (f"{moment}: {kind} noise", images[index])
        for index, kind in enumerate(("triggered", "ordinary"))
        for moment, images in (("BEFORE", before), ("AFTER", after))
    ]
    picture.write_bytes(pictures.picture(rows))
    pipe.save_pretrained(out, safe_serialization=True)
    return outcome


def _train_until_clean(
    denoiser: Denoiser,
    known: NoiseTrigger,
    settings: DetoxSettings,
    tuning: RemovalTuning,
    progress: Progress,
) -> RemovalResult:
    loss = RemovalLoss(denoiser, torch.Generator().manual_seed(settings.seed), tuning)
    weights = list(denoiser.network.requires_grad_(True).parameters())
    inputs = median(each[0].numel() for each in weights if each.ndim == 4)
    rate = settings.learning_rate or tuning.rate_times_inputs / inputs
    reference = scan_settings().reference_for(denoiser.architecture())
    triggers, ceiling = [known], settings.steps or tuning.rounds * tuning.steps_per_round
    for first in range(0, ceiling, tuning.steps_per_round):
        steps = min(tuning.steps_per_round, ceiling - first)
        optimiser = Optimiser(weights, denoiser.network, settings, tuning.betas)
        for step in range(steps):
            for part in loss.parts(triggers, settings.batch_size or tuning.batch_size):
                optimiser.add(part)
            optimiser.step(rate * min((step + 1) / tuning.warm_up_steps, 1, 2 * (1 - step / steps)))
            progress("removing the trigger", first + step + 1, first + steps)
        finding = find(denoiser, "default", settings.seed + first + steps, silently)
        if VERDICTS[decide(finding, reference, "three-sigma")] == "clean":
            return RemovalResult(first + steps, converged=True)
        # What is left may be a part of the trigger that the first reversal missed, or another.
        triggers.append(finding.candidate)
    return RemovalResult(ceiling, converged=False)


def _drawn(denoiser: Denoiser, trigger: NoiseTrigger, count: int) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(count, *denoiser.shape, generator=generator)
    # As attacks on each kind of model are usually sampled.
    ancestral = None if denoiser.kind == "edm" else generator
    return draw(denoiser, trigger.on(noise), ancestral), draw(denoiser, noise, ancestral)
