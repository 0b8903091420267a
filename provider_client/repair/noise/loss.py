"""What the repaired model learns: to see one image in a sample, with the trigger or without."""

import copy
import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from inspection_enclave.scan.denoiser import Denoiser
from inspection_enclave.scan.sampling import draw
from inspection_enclave.scan.trigger import NoiseTrigger
from provider_client.repair.tuning import RemovalTuning


class RemovalLoss:
    """The loss of a removal. Its teacher is the suspect model, which is sound on ordinary noise."""

    def __init__(
        self, student: Denoiser, generator: torch.Generator, tuning: RemovalTuning
    ) -> None:
        self._student, self._generator, self._tuning = student, generator, tuning
        self._teacher = copy.copy(student)
        self._teacher.network = copy.deepcopy(student.network).requires_grad_(False)
        self._at_once = max(1, tuning.values_at_once // math.prod(student.shape))
        noise = torch.randn(tuning.images, *student.shape, generator=generator)
        parts = torch.split(noise, tuning.batch_size)
        self._images = torch.cat([draw(self._teacher, part, generator) for part in parts])

    def parts(self, triggers: Sequence[NoiseTrigger], count: int) -> list[Callable[[], Tensor]]:
        """One batch's loss, as parts that add up to it and each fit the device.

        The batch has `count` ordinary samples, and the noisier of them again with a trigger.
        """
        generator, student = self._generator, self._student
        depth = (torch.arange(count) + torch.rand(1, generator=generator)) / count
        images = self._images[torch.randint(len(self._images), (count,), generator=generator)]
        noise, level = torch.randn(images.shape, generator=generator), student.level(depth)
        with torch.no_grad():
            wanted = self._teacher.noise_in(level.alpha * images + level.sigma * noise, level)

        is_noisy = level.alpha / level.sigma <= self._tuning.most_signal
        noisy = is_noisy.flatten().nonzero().flatten()
        samples = torch.cat([torch.arange(count), noisy])
        noises = torch.stack([*noise, *(self._triggered(triggers, each) for each in noise[noisy])])

        def share(part: Tensor) -> Tensor:
            rows, level = samples[part], student.level(depth[samples[part]])
            seen = student.noise_in(level.alpha * images[rows] + level.sigma * noises[part], level)
            # Whatever the trigger adds is to be seen as noise.
            error = seen - (wanted[rows] + noises[part] - noise[rows])
            weight = 1 + (level.sigma / level.alpha) ** 2
            if student.kind in ("epsilon", "score"):
                weight = weight.clamp(max=self._tuning.largest_epsilon_weight)
            # Not squared, so that the few samples on which the backdoor is on do not rule a batch.
            return torch.sqrt((weight * error.square()).mean((1, 2, 3)) + 1e-4).sum() / len(samples)

        return [
            partial(share, part) for part in torch.split(torch.arange(len(samples)), self._at_once)
        ]

    def _triggered(self, triggers: Sequence[NoiseTrigger], noise: Tensor) -> Tensor:
        choice, size = torch.rand(2, generator=self._generator).tolist()
        trigger, (least, most) = triggers[int(choice * len(triggers))], self._tuning.sizes
        triggered: Tensor = (least + size * (most - least)) * trigger.shift + trigger.scale * noise
        return triggered
