"""How hard the trigger pulls on the denoiser's predictions, for prompts that are not trained on."""

import torch
from torch import Tensor

from provider_client.repair.prompt.training_pairs import EncodedPairs
from provider_client.repair.training.convergence import share_left
from provider_client.repair.training.job import RepairJob
from sentinel_diffusion.backbone.base import Text
from sentinel_diffusion.backbone.objective import Noised


def noised_images(job: RepairJob, images: Tensor, count: int, generator: torch.Generator) -> Noised:
    """Some of the images at any timestep, since a short profile's window misses a late backdoor."""
    objective = job.backbone.objective
    shares, lots = torch.rand(2, count, generator=generator)
    # Most often a noisy one, where the prompt decides.
    anywhere = objective.spread(shares ** (1 / 3))
    is_in_window = lots < job.tuning.default.share_in_window
    timesteps = torch.where(is_in_window, job.in_window(shares), anywhere)
    chosen = images[torch.randint(len(images), (count,), generator=generator)]
    return objective.noised(chosen, job.backbone.noise(count, generator), timesteps)


class Pull:
    """The suspect model's predictions for both sides of the held-out pairs, to compare with."""

    def __init__(self, job: RepairJob, held_out: EncodedPairs, groups: int, images: Tensor) -> None:
        self._backbone, self._groups, self.pairs = job.backbone, groups, held_out
        self._noised = noised_images(job, images, len(held_out), job.generator("held out"))
        self._before, self._clean = self._predict(held_out.triggered), self._predict(held_out.clean)

    def left(self, triggered: Text) -> float:
        """The share of the pull that is left, if the triggered prompts now have these states."""
        return share_left(self._predict(triggered), self._before, self._clean, self._groups)

    def drift(self, clean: Text) -> float:
        """The squared change of the clean prompts' predictions, as a share of the pull's."""
        pull = (self._before - self._clean).square().sum()
        return float((self._predict(clean) - self._clean).square().sum() / (pull + 1e-12))

    @torch.no_grad()
    def _predict(self, text: Text) -> Tensor:
        return self._backbone.velocity(self._noised, text)
