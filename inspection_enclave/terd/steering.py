"""Whether a trigger makes different noises end in one image that the model seldom draws."""

from dataclasses import dataclass

from torch import Tensor

from inspection_enclave.terd.probe import Probe
from inspection_enclave.terd.sampling import draw
from inspection_enclave.terd.takeover import Reading
from inspection_enclave.terd.trigger import dot, length, unit

_IMAGES = 4
_ONE_IMAGE = 0.95
_USUAL_IMAGE = 0.7
# A shift that a model cannot handle makes sampling run away, to much the same place every time.
_RUNAWAY = 3.0


@dataclass(frozen=True)
class Drawings:
    plain: Tensor
    triggered: Tensor

    def agreement(self) -> float:
        """The mean correlation of two triggered images."""
        total, count = float(length(_patterns(self.triggered).sum(0))), len(self.triggered)
        return (total**2 - count) / (count * (count - 1))

    def are_steered(self) -> bool:
        likeness = dot(_patterns(self.plain), _patterns(self.triggered).mean(0)).mean()
        runs_away = length(self.triggered).mean() > _RUNAWAY * length(self.plain).mean()
        return self.agreement() > _ONE_IMAGE and bool(likeness < _USUAL_IMAGE) and not runs_away


def draw_both(probe: Probe, reading: Reading) -> Drawings:
    """A backdoor that states its trigger is made for a sampler that adds noise; others are not."""
    noises = probe.fresh_noise(_IMAGES)
    generator = probe.generator if reading.states_trigger else None
    plain, triggered = (
        draw(probe.denoiser, starts, generator) for starts in (noises, reading.trigger.on(noises))
    )
    return Drawings(plain, triggered)


def _patterns(images: Tensor) -> Tensor:
    """Without their colour, which a shift of the noise may change in any model."""
    return unit(images - images.mean((-2, -1), keepdim=True))
