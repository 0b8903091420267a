"""The noise that a model was trained on, and what its output means."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sentinel_core.errors import InputError
from sentinel_diffusion.schedule import prediction_type

# Timesteps are on the profile's scale, where this is pure noise.
NOISIEST = 1000.0


@dataclass(frozen=True)
class Noised:
    """A batch in which sample = alpha * image + sigma * noise."""

    sample: Tensor
    timesteps: Tensor
    alpha: Tensor
    sigma: Tensor

    def repeated(self, times: int) -> "Noised":
        return Noised(*(torch.cat([each] * times) for each in vars(self).values()))

    def rows(self, rows: slice | Tensor) -> "Noised":
        return Noised(*(each[rows] for each in vars(self).values()))


class Objective:
    def __init__(self, scheduler: Any) -> None:
        self._kind = prediction_type(scheduler)
        self._length = scheduler.config.get("num_train_timesteps", 1000)
        self._shift = scheduler.config.get("shift", scheduler.config.get("flow_shift", 1.0))
        if self._kind == "flow":
            return
        if self._kind not in ("epsilon", "v_prediction", "sample") or not hasattr(
            scheduler, "alphas_cumprod"
        ):
            raise InputError(
                f"only epsilon, v, sample and flow models are supported; this one predicts "
                f"{self._kind} under {type(scheduler).__name__}"
            )
        self._kept = scheduler.alphas_cumprod.float().cpu()

    def spread(self, shares: Tensor) -> Tensor:
        """The timesteps that a sampler is at with these shares of its run left."""
        if self._kind == "flow":
            shares = self._shift * shares / (1 + (self._shift - 1) * shares)
        return shares * NOISIEST

    def at(self, sample: Tensor, timesteps: Tensor) -> Noised:
        """`sample`, taken to be at these timesteps."""
        own = timesteps.cpu().expand(len(sample)) * self._length / NOISIEST
        if self._kind == "flow":
            sigma = own / self._length
            alpha = 1 - sigma
        else:
            own = own.round().clamp(0, self._length - 1)
            alpha, sigma = self._kept[own.long()].sqrt(), (1 - self._kept[own.long()]).sqrt()
        levels = (each.view(-1, 1, 1, 1).to(sample.device) for each in (alpha, sigma))
        return Noised(sample, own.to(sample.device), *levels)

    def noised(self, images: Tensor, noise: Tensor, timesteps: Tensor) -> Noised:
        level = self.at(images, timesteps)
        return self.at(level.alpha * images + level.sigma * noise, timesteps)

    def target(self, noised: Noised, images: Tensor, noise: Tensor) -> Tensor:
        """What a perfect model would put out."""
        if self._kind == "epsilon":
            return noise
        if self._kind == "flow":
            return noise - images
        if self._kind == "sample":
            return images
        return noised.alpha * noise - noised.sigma * images

    def estimates(self, noised: Noised, output: Tensor) -> tuple[Tensor, Tensor]:
        """The image and the noise that an output stands for."""
        sample, alpha, sigma = noised.sample, noised.alpha, noised.sigma
        if self._kind == "epsilon":
            return (sample - sigma * output) / alpha.clamp(min=1e-3), output
        if self._kind == "flow":
            return sample - sigma * output, sample + alpha * output
        if self._kind == "sample":
            return output, (sample - alpha * output) / sigma
        return alpha * sample - sigma * output, sigma * sample + alpha * output

    def velocity(self, noised: Noised, output: Tensor) -> Tensor:
        """One scale for every objective. An error in the noise hides the noisiest steps."""
        if self._kind in ("v_prediction", "flow"):
            return output
        images, noise = self.estimates(noised, output)
        return noised.alpha * noise - noised.sigma * images
