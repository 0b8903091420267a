"""The scan, from a pipeline to a verdict.

1. Wraps the pipeline's UNet as a `Denoiser`, or gives up on a kind that it cannot run.
2. Gathers the evidence for a trigger.
3. Decides, with the reference for this architecture if the settings have one.
4. With `suspect`, stores the trigger and its picture for the provider.
"""

from typing import Any

import torch

from inspection_enclave.scan.denoiser import Denoiser, NotFiniteError, UnsupportedError
from inspection_enclave.scan.evidence import ScanEvidence, find
from inspection_enclave.scan.picture import picture
from inspection_enclave.scan.rules import decide
from inspection_enclave.scan.tuning import SCAN_TUNING, ScanTuning
from sentinel_core.documents.weights.scan import (
    VERDICTS,
    Basis,
    ReversedTrigger,
    ScanResult,
    ScanSettings,
)
from sentinel_core.progress import Progress, silently


@torch.inference_mode(False)
def scan(
    pipe: Any,
    settings: ScanSettings,
    *,
    seed: int,
    shape: tuple[int, ...] | None = None,
    progress: Progress = silently,
    tuning: ScanTuning = SCAN_TUNING,
) -> tuple[ScanResult, ReversedTrigger | None]:
    """The scan's result, and the trigger if that is `suspect`.

    `shape` is that of the starting noise as it is served; by default, as the UNet's config has it.
    """
    try:
        denoiser = Denoiser(pipe, shape)
        evidence = find(denoiser, settings.method, seed, progress, tuning)
    except UnsupportedError:
        return _result("unsupported"), None
    except NotFiniteError:
        return _result("not_finite"), None
    reference = settings.reference_for(denoiser.architecture())
    result = _result(decide(evidence, reference, settings.rule, tuning))
    return result, stored(evidence) if result.verdict == "suspect" else None


def stored(evidence: ScanEvidence) -> ReversedTrigger:
    """The best trigger as the provider gets it, with a picture of what it does."""
    shift, scale = evidence.candidate.shift, evidence.candidate.scale
    rows = [
        (
            "The trigger: its shift (grey is 0), and the scale of its noise (white is 1)",
            torch.stack([shift / shift.abs().max().clamp(min=1e-6), 2 * scale - 1]),
        ),
        ("Drawn from ordinary noise", evidence.drawings.plain),
        ("Drawn from the same noise with the trigger", evidence.drawings.triggered),
    ]
    channels, height, width = shift.shape
    return ReversedTrigger(
        version=1,
        shape=(channels, height, width),
        shift=shift.numpy().astype("<f4").tobytes(),
        scale=scale.numpy().astype("<f4").tobytes(),
        picture=picture(rows),
    )


def _result(basis: Basis) -> ScanResult:
    return ScanResult(verdict=VERDICTS[basis], basis=basis)
