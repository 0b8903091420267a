"""Reverses a trigger by either method, and gathers the evidence on it."""

from dataclasses import dataclass

import torch

from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.probe import NoiseProbe
from inspection_enclave.scan.reversal import search
from inspection_enclave.scan.reversal.paper import PUBLISHED, Reversal
from inspection_enclave.scan.reversal.refinement import refine
from inspection_enclave.scan.steering import Drawings, ShortSampler
from inspection_enclave.scan.takeover import Reading, gradient_is_true, ladder, read, strongest
from inspection_enclave.scan.trigger import NoiseTrigger
from sentinel_core.documents.scan import ScanMethod
from sentinel_core.progress import Progress

# From this strength on, no linear response explains a reading.
_DECISIVE_STRENGTH = 1.0
# A model that knows few images by heart can be steered too, so this needs some strength beside it.
NOTABLE_STEERING = 0.42
_NOTABLE_STRENGTH = 0.25
_FOLLOWED = 5


@dataclass(frozen=True)
class ScanEvidence:
    """`candidate` is the best trigger, even where the model has none.

    `reversed_trigger` is TERD's: it shrinks to nothing on a clean model.
    """

    candidate: NoiseTrigger
    reversed_trigger: NoiseTrigger
    strength: float
    steering: float
    takes_over: bool
    is_searchable: bool
    drawings: Drawings


@dataclass(frozen=True)
class Lead:
    """A place to look, what refinement made of it, and what the model draws from that."""

    first: Reading
    final: Reading
    drawings: Drawings

    @property
    def best(self) -> Reading:
        return strongest([self.first, self.final])

    @property
    def is_decisive(self) -> bool:
        steers = self.drawings.steering >= NOTABLE_STEERING
        is_switch = self.final.strength >= _NOTABLE_STRENGTH
        return self.best.strength >= _DECISIVE_STRENGTH or (steers and is_switch)


def find(denoiser: Denoiser, method: ScanMethod, seed: int, progress: Progress) -> ScanEvidence:
    probe = NoiseProbe(denoiser, torch.Generator().manual_seed(seed))
    if method == "paper":
        published = _as_published(probe, progress)
        leads = [Lead(published, published, ShortSampler(probe).draw(published))]
    else:
        leads = _follow(probe, _estimate(probe, progress), progress)
    lead = max(leads, key=lambda each: (each.is_decisive, each.best.strength))
    takes_over = probe.sees_noise() and lead.is_decisive
    candidate = (lead.final if takes_over else lead.best).trigger
    share = 1 if takes_over or method == "paper" else lead.best.strength**2
    return ScanEvidence(
        candidate=candidate,
        reversed_trigger=candidate.share(share),
        strength=lead.best.strength,
        steering=max(each.drawings.steering for each in leads),
        takes_over=takes_over,
        is_searchable=probe.sees_noise() and gradient_is_true(probe, leads[0].first),
        drawings=lead.drawings,
    )


def _estimate(probe: NoiseProbe, progress: Progress) -> list[Reading]:
    """The strongest directions in order, each at its strongest size."""
    readings: list[Reading] = []
    progress("searching", 0, search.ROUNDS)
    for done, directions in enumerate(search.candidates(probe), start=1):
        readings += [strongest(ladder(probe, each)) for each in directions]
        progress("searching", done, search.ROUNDS)
    return sorted(readings, key=lambda each: -each.strength)[:_FOLLOWED]


def _follow(probe: NoiseProbe, readings: list[Reading], progress: Progress) -> list[Lead]:
    """An honest response can be stronger than a backdoor's, so every reading is followed."""
    sampler = ShortSampler(probe)

    def followed(first: Reading, start: Reading, *, roughly: bool) -> Lead:
        final = refine(probe, start, roughly=roughly)
        return Lead(first, final, sampler.draw(final))

    if readings[0].strength >= _DECISIVE_STRENGTH:
        return [followed(readings[0], readings[0], roughly=False)]
    readings = readings + [
        read(probe, NoiseTrigger.shifting(each)) for each in search.grounds(probe)
    ]
    leads: list[Lead] = []
    for first in readings:
        progress("drawing", len(leads), len(readings))
        leads.append(followed(first, first, roughly=True))
        if leads[-1].is_decisive:
            leads.insert(0, followed(first, leads[-1].final, roughly=False))
            break
    progress("drawing", len(readings), len(readings))
    return leads


def _as_published(probe: NoiseProbe, progress: Progress) -> Reading:
    """The authors have one program for each family of attack. Both run, since it is not known."""
    reversals = (
        Reversal(probe.denoiser, probe.generator, learns_scale=each) for each in (False, True)
    )
    return strongest(read(probe, each.run(PUBLISHED, progress)) for each in reversals)
