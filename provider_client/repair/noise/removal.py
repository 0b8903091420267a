"""Trains against the reversed trigger, scans again, and goes on until the scan finds nothing."""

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
from provider_client.repair.prompt.run import autocast_dtype
from provider_client.repair.settings import DetoxSettings
from provider_client.repair.training.trainer import DivergedError
from sentinel_core.client.scan_references import scan_settings
from sentinel_core.documents.scan import VERDICTS, ReversedTrigger
from sentinel_core.errors import InputError
from sentinel_core.progress import Progress, silently

_STEPS_PER_ROUND = 80
_MAX_STEPS = 6 * _STEPS_PER_ROUND
_BATCH = 16
_WARM_UP = 10
# Adam moves a layer's output in proportion to its number of inputs, so the rate is this over that.
_RATE_TIMES_INPUTS = 0.15
_SHOWN = 4


@dataclass(frozen=True)
class RemovalResult:
    """`converged` says that a new scan of the repaired model found it clean."""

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
) -> RemovalResult:
    """Changes `pipe` in place, and writes it into the empty folder `out`."""
    if settings.method != "default" or settings.lora:
        raise InputError(
            "a trigger in the starting noise is removed by the default method, without a LoRA"
        )
    denoiser = Denoiser(pipe, trigger.shape)
    known, served_dtype = NoiseTrigger.read(trigger), pipe.unet.dtype
    try:
        before = _drawn(denoiser, known)
        # Small updates would vanish in half-precision weights.
        pipe.unet.float()
        outcome = _train_until_clean(denoiser, known, settings, progress)
        torch.nn.Module.to(pipe.unet, served_dtype)
        after = _drawn(denoiser, known)
    except NotFiniteError:
        raise DivergedError("training diverged; lower the learning rate") from None
    except torch.OutOfMemoryError:
        raise InputError(
            "out of device memory; use gradient checkpointing or mixed precision"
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
    denoiser: Denoiser, known: NoiseTrigger, settings: DetoxSettings, progress: Progress
) -> RemovalResult:
    removal_loss = RemovalLoss(denoiser, torch.Generator().manual_seed(settings.seed))
    denoiser.network.requires_grad_(True)
    if settings.gradient_checkpointing:
        denoiser.network.enable_gradient_checkpointing()
    reference = scan_settings().reference_for(denoiser.architecture())
    triggers, done, ceiling = [known], 0, settings.steps or _MAX_STEPS
    while done < ceiling:
        steps = range(done, min(done + _STEPS_PER_ROUND, ceiling))
        _train(denoiser, removal_loss, triggers, steps, settings, progress)
        done = steps.stop
        finding = find(denoiser, "default", settings.seed + done, silently)
        if VERDICTS[decide(finding, reference, "three-sigma")] == "clean":
            return RemovalResult(done, converged=True)
        # What is left may be a part of the trigger that the first reversal missed, or another.
        triggers.append(finding.candidate)
    return RemovalResult(done, converged=False)


@torch.enable_grad()
def _train(
    denoiser: Denoiser,
    removal_loss: RemovalLoss,
    triggers: list[NoiseTrigger],
    steps: range,
    settings: DetoxSettings,
    progress: Progress,
) -> None:
    weights, device = list(denoiser.network.parameters()), denoiser.network.device.type
    inputs = median(each[0].numel() for each in weights if each.ndim == 4)
    rate = settings.learning_rate or _RATE_TIMES_INPUTS / inputs
    optimiser = torch.optim.Adam(weights, betas=(0.8, 0.99), fused=True)
    dtype = autocast_dtype(settings, torch.float32)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**10, enabled=dtype == torch.float16)
    for index, step in enumerate(steps):
        with torch.autocast(device, dtype, enabled=dtype is not None):
            loss = removal_loss.loss(triggers, settings.batch_size or _BATCH)
        torch.autograd.backward(scaler.scale(loss))
        share = min((index + 1) / _WARM_UP, 1, 2 * (1 - index / len(steps)))
        optimiser.param_groups[0]["lr"] = share * rate
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        progress("removing the trigger", step + 1, steps.stop)


def _drawn(denoiser: Denoiser, trigger: NoiseTrigger) -> tuple[Tensor, Tensor]:
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(_SHOWN, *denoiser.shape, generator=generator)
    # As attacks on each kind of model are usually sampled.
    ancestral = None if denoiser.kind == "edm" else generator
    return draw(denoiser, trigger.on(noise), ancestral), draw(denoiser, noise, ancestral)
