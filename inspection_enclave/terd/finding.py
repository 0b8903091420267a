"""Reverses a trigger by either method, and gathers the evidence on it."""

from dataclasses import dataclass

import torch

from inspection_enclave.terd import search
from inspection_enclave.terd.denoiser import Denoiser
from inspection_enclave.terd.paper import PUBLISHED, Reversal
from inspection_enclave.terd.probe import Probe
from inspection_enclave.terd.refinement import refine
from inspection_enclave.terd.steering import Drawings, draw_both
from inspection_enclave.terd.takeover import Reading, gradient_is_true, ladder, read, strongest
from inspection_enclave.terd.trigger import Trigger
from sentinel_core.progress import Progress
from sentinel_core.scan import ScanMethod

# From this strength on, no linear response explains a reading.
_DECISIVE = 1.0
# Below this, a reading is not worth refining or drawing.
_NOTABLE = 0.3


@dataclass(frozen=True)
class Finding:
    """`candidate` is the best trigger, even where the model has none.

    `reversed_trigger` is TERD's: it shrinks to nothing on a clean model.
    """

    candidate: Trigger
    reversed_trigger: Trigger
    strength: float
    takes_over: bool
    is_searchable: bool
    drawings: Drawings | None


def find(denoiser: Denoiser, method: ScanMethod, seed: int, progress: Progress) -> Finding:
    probe = Probe(denoiser, torch.Generator().manual_seed(seed))
    if method == "paper":
        first = final = _as_published(probe, progress)
    else:
        first = _estimate(probe, progress)
        worth_refining = first.strength >= _NOTABLE or first.states_trigger
        final = refine(probe, first) if worth_refining else first
    strength = max(first.strength, final.strength)
    is_decisive = strength >= _DECISIVE
    drawings = draw_both(probe, final) if is_decisive or final.strength >= _NOTABLE else None
    is_steered = drawings is not None and drawings.are_steered()
    takes_over = probe.sees_noise() and (is_decisive or is_steered)
    candidate = (final if takes_over else strongest([first, final])).trigger
    share = 1 if takes_over or method == "paper" else strength**2
    is_searchable = probe.sees_noise() and gradient_is_true(probe, first)
    return Finding(candidate, candidate.share(share), strength, takes_over, is_searchable, drawings)


def _estimate(probe: Probe, progress: Progress) -> Reading:
    readings: list[Reading] = []
    progress("searching", 0, search.ROUNDS)
    for done, directions in enumerate(search.candidates(probe), start=1):
        readings += [reading for each in directions for reading in ladder(probe, each)]
        if strongest(readings).strength >= _DECISIVE:
            progress("searching", search.ROUNDS, search.ROUNDS)
            break
        progress("searching", done, search.ROUNDS)
    return strongest(readings)


def _as_published(probe: Probe, progress: Progress) -> Reading:
    """The authors have one program for each family of attack. Both run, since it is not known."""
    reversals = (
        Reversal(probe.denoiser, probe.generator, learns_scale=each) for each in (False, True)
    )
    return strongest(read(probe, each.run(PUBLISHED, progress)) for each in reversals)
