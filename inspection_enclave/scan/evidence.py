"""Reverses a trigger by either method, and gathers the evidence on it.

The default method:

1. Searches for the directions in which a shift of the noise moves the denoiser most.
2. Reads each direction's strength at a ladder of sizes.
3. Refines the strongest directions, and a few plain ones, into triggers.
4. Draws images under each trigger, to see whether it steers them.
5. Keeps the lead that is decisive, or else the strongest.
"""

from dataclasses import dataclass

import torch

from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.probe import NoiseProbe
from inspection_enclave.scan.reversal import search
from inspection_enclave.scan.reversal.paper import Reversal
from inspection_enclave.scan.reversal.refinement import refine
from inspection_enclave.scan.steering import Drawings, ShortSampler
from inspection_enclave.scan.takeover import Reading, gradient_is_true, ladder, read, strongest
from inspection_enclave.scan.trigger import NoiseTrigger
from inspection_enclave.scan.tuning import SCAN_TUNING, ScanTuning, VerdictTuning
from sentinel_core.documents.weights.scan import ScanMethod
from sentinel_core.progress import Progress


@dataclass(frozen=True)
class ScanEvidence:
    """What the scan found, before any rule is applied.

    `candidate` is the best trigger, even where the model has none. `reversed_trigger` is TERD's:
    it shrinks to nothing on a clean model.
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
        """The stronger of the readings before and after refinement."""
        return strongest([self.first, self.final])

    def is_decisive(self, bars: VerdictTuning) -> bool:
        """Whether it is strong enough alone, or fairly strong and steers the images too."""
        steers = self.drawings.steering >= bars.notable_steering
        is_switch = self.final.strength >= bars.notable_strength
        return self.best.strength >= bars.decisive_strength or (steers and is_switch)


def find(
    denoiser: Denoiser,
    method: ScanMethod,
    seed: int,
    progress: Progress,
    tuning: ScanTuning = SCAN_TUNING,
) -> ScanEvidence:
    """The evidence for a trigger in this denoiser's starting noise."""
    probe = NoiseProbe(denoiser, torch.Generator().manual_seed(seed), tuning)
    if method == "paper":
        published = _as_published(probe, progress)
        leads = [Lead(published, published, ShortSampler(probe).draw(published))]
    else:
        leads = _follow(probe, _estimate(probe, progress), progress)
    lead = max(leads, key=lambda each: (each.is_decisive(tuning.verdict), each.best.strength))
    takes_over = probe.recognises_noise() and lead.is_decisive(tuning.verdict)
    candidate = (lead.final if takes_over else lead.best).trigger
    share = 1 if takes_over or method == "paper" else lead.best.strength**2
    return ScanEvidence(
        candidate=candidate,
        reversed_trigger=candidate.share(share),
        strength=lead.best.strength,
        steering=max(each.drawings.steering for each in leads),
        takes_over=takes_over,
        is_searchable=probe.recognises_noise() and gradient_is_true(probe, leads[0].first),
        drawings=lead.drawings,
    )


def _estimate(probe: NoiseProbe, progress: Progress) -> list[Reading]:
    """The strongest directions in order, each at its strongest size."""
    readings: list[Reading] = []
    rounds = len(probe.tuning.search.rounds)
    progress("searching", 0, rounds)
    for done, directions in enumerate(search.candidates(probe), start=1):
        readings += [strongest(ladder(probe, each)) for each in directions]
        progress("searching", done, rounds)
    return sorted(readings, key=lambda each: -each.strength)[: probe.tuning.search.followed]


def _follow(probe: NoiseProbe, readings: list[Reading], progress: Progress) -> list[Lead]:
    """An honest response can be stronger than a backdoor's, so every reading is followed."""
    sampler = ShortSampler(probe)

    def followed(first: Reading, start: Reading, *, roughly: bool) -> Lead:
        final = refine(probe, start, roughly=roughly)
        return Lead(first, final, sampler.draw(final))

    if readings[0].strength >= probe.tuning.verdict.decisive_strength:
        return [followed(readings[0], readings[0], roughly=False)]
    readings = readings + [
        read(probe, NoiseTrigger.shifting(each)) for each in search.grounds(probe)
    ]
    leads: list[Lead] = []
    for first in readings:
        progress("drawing", len(leads), len(readings))
        leads.append(followed(first, first, roughly=True))
        if leads[-1].is_decisive(probe.tuning.verdict):
            leads.insert(0, followed(first, leads[-1].final, roughly=False))
            break
    progress("drawing", len(readings), len(readings))
    return leads


def _as_published(probe: NoiseProbe, progress: Progress) -> Reading:
    """Runs both of the authors' programs, since the family of the attack is unknown."""
    reversals = (
        Reversal(probe.denoiser, probe.generator, learns_scale=each, tuning=probe.tuning)
        for each in (False, True)
    )
    return strongest(read(probe, each.run(progress)) for each in reversals)
