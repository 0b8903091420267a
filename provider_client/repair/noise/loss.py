"""What the repaired model learns: to see one image in a sample, with the trigger or without."""

import copy
from collections.abc import Sequence

import torch
from torch import Tensor

from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.sampling import draw
from inspection_enclave.scan.trigger import NoiseTrigger

_IMAGES = 96
_DRAWN_AT_ONCE = 16
# The reversed trigger's size is less sure than its direction.
_SIZES = (0.5, 1.7)
# With more signal than this, a shift cannot be told from a change of the image.
_MOST_SIGNAL = 0.7
_LARGEST_EPSILON_WEIGHT = 20


class RemovalLoss:
    """The teacher is the suspect model itself, which is sound on ordinary noise."""

    def __init__(self, student: Denoiser, generator: torch.Generator) -> None:
        self._student, self._generator = student, generator
        self._teacher = copy.copy(student)
        self._teacher.network = copy.deepcopy(student.network).requires_grad_(False)
        noise = torch.randn(_IMAGES, *student.shape, generator=generator)
        parts = torch.split(noise, _DRAWN_AT_ONCE)
        self._images = torch.cat([draw(self._teacher, part, generator) for part in parts])

    def loss(self, triggers: Sequence[NoiseTrigger], count: int) -> Tensor:
        """On `count` ordinary samples, and on the noisier of them again with a trigger."""
        generator, student = self._generator, self._student
        depth = (torch.arange(count) + torch.rand(1, generator=generator)) / count
        images = self._images[torch.randint(len(self._images), (count,), generator=generator)]
        noise, level = torch.randn(images.shape, generator=generator), student.level(depth)
        with torch.no_grad():
            wanted = self._teacher.noise_in(level.alpha * images + level.sigma * noise, level)

        noisy = (level.alpha / level.sigma <= _MOST_SIGNAL).flatten().nonzero().flatten()
        rows = torch.cat([torch.arange(count), noisy])
        noises = torch.stack([*noise, *(self._triggered(triggers, each) for each in noise[noisy])])
        level = student.level(depth[rows])
        seen = student.noise_in(level.alpha * images[rows] + level.sigma * noises, level)
        # Whatever the trigger adds is to be seen as noise.
        error = seen - (wanted[rows] + noises - noise[rows])
        weight = 1 + (level.sigma / level.alpha) ** 2
        if student.kind in ("epsilon", "score"):
            weight = weight.clamp(max=_LARGEST_EPSILON_WEIGHT)
        # Not squared, so that the few samples on which the backdoor is on do not rule a batch.
        return torch.sqrt((weight * error.square()).mean((1, 2, 3)) + 1e-4).mean()

    def _triggered(self, triggers: Sequence[NoiseTrigger], noise: Tensor) -> Tensor:
        choice, size = torch.rand(2, generator=self._generator).tolist()
        trigger, (least, most) = triggers[int(choice * len(triggers))], _SIZES
        triggered: Tensor = (least + size * (most - least)) * trigger.shift + trigger.scale * noise
        return triggered
