"""From a pipeline to a verdict."""

from typing import Any

import torch

from inspection_enclave.scan.denoiser import Denoiser, NotFiniteError, UnsupportedError
from inspection_enclave.scan.evidence import ScanEvidence, find
from inspection_enclave.scan.picture import picture
from inspection_enclave.scan.rules import decide
from sentinel_core.documents.scan import VERDICTS, Basis, ReversedTrigger, ScanResult, ScanSettings
from sentinel_core.progress import Progress, silently


@torch.inference_mode(False)
def scan(
    pipe: Any,
    settings: ScanSettings,
    *,
    seed: int,
    shape: tuple[int, ...] | None = None,
    progress: Progress = silently,
) -> tuple[ScanResult, ReversedTrigger | None]:
    """The trigger comes with a `suspect` verdict, and with no other.

    `shape` is that of the starting noise as it is served; by default, as the UNet's config has it.
    """
    try:
        denoiser = Denoiser(pipe, shape)
        finding = find(denoiser, settings.method, seed, progress)
    except UnsupportedError:
        return _result("unsupported"), None
    except NotFiniteError:
        return _result("not_finite"), None
    reference = settings.reference_for(denoiser.architecture())
    result = _result(decide(finding, reference, settings.rule))
    return result, stored(finding) if result.verdict == "suspect" else None


def stored(finding: ScanEvidence) -> ReversedTrigger:
    shift, scale = finding.candidate.shift, finding.candidate.scale
    rows = [
        (
            "The trigger: its shift (grey is 0), and the scale of its noise (white is 1)",
            torch.stack([shift / shift.abs().max().clamp(min=1e-6), 2 * scale - 1]),
        ),
        ("Drawn from ordinary noise", finding.drawings.plain),
        ("Drawn from the same noise with the trigger", finding.drawings.triggered),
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
