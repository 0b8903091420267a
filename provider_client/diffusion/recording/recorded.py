"""A finished call, holding all that the server's next call could change."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from provider_client.diffusion.recording.transfer import HostCopy
from provider_client.spool.file import Entry, Label
from sentinel_core.logs.log import Array, Log, numpy_dtype
from sentinel_core.logs.profile import Profile, make_profile
from sentinel_diffusion import schedule

logger = logging.getLogger("provider_client")
# numpy has no bfloat16 of its own, so values cross over as integers.
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Trajectories:
    """What the scheduler was given at each call, on its way to the host."""

    def __init__(
        self, tensors: Sequence[torch.Tensor], indices: Sequence[int | None], scheduler: Any
    ) -> None:
        self.size = sum(each.nbytes for each in tensors)
        self._copy, self._indices = HostCopy(tensors), indices
        # `set_timesteps` replaces a scheduler's lists, and does not write into them.
        self._scheduler = copy.copy(scheduler)

    def logs(self, outline: Profile) -> tuple[Profile, list[Log]]:
        scheduler, tensors = self._scheduler, self._copy.wait()
        predictions, samples = tensors[0::3], tensors[1::3]
        timesteps = [float(each.flatten()[0]) for each in tensors[2::3]]
        alpha, sigma = schedule.noise_levels(scheduler, timesteps, self._indices)
        dtype = torch.promote_types(predictions[0].dtype, samples[-1].dtype)
        profile = make_profile(
            prediction_type=schedule.prediction_type(scheduler),
            timestep=schedule.on_common_scale(scheduler, timesteps),
            alpha=alpha,
            sigma=sigma,
            shape=outline.shape,
            dtype=str(dtype).removeprefix("torch."),
            sampler=outline.sampler,
        )

        def stacked(steps: list[torch.Tensor]) -> Array:
            # Joined by numpy: torch would put its whole pool of threads to work.
            frames = [
                each.to(dtype).view(_BITS[dtype.itemsize]).numpy(force=True) for each in steps
            ]
            return np.stack(frames, axis=1).view(numpy_dtype(profile.dtype))[:, : profile.calls]

        return profile, list(map(Log, stacked(predictions), stacked(samples)))


@dataclass(frozen=True, repr=False)
class Recorded:
    """Its methods may run on any thread. `outline` is the call's profile without any step."""

    digest: Callable[[], str]
    outline: Profile
    prompts: Sequence[tuple[bytes, dict[str, bytes]]]
    seeds: Sequence[int | None]
    trajectories: Trajectories | None

    @property
    def images(self) -> int:
        return len(self.prompts)

    @property
    def size(self) -> int:
        kept = {name: len(data) for _, each in self.prompts for name, data in each.items()}
        texts = sum(len(prompt) for prompt, _ in self.prompts)
        return texts + sum(kept.values()) + (self.trajectories.size if self.trajectories else 0)

    def prompts_only(self) -> "Recorded":
        return replace(self, trajectories=None)

    def entries(self) -> list[Entry]:
        """For the spool: an image whose trajectory is of no use leaves its prompt alone."""
        try:
            entries = self.whole_entries()
        except Exception as error:
            if self.trajectories is None:
                raise
            logger.info("only the prompt of this call is kept: %s", error)
            return self.prompts_only().entries()
        return [each.usable() for each in entries]

    def whole_entries(self) -> list[Entry]:
        profile, logs = self.outline, [Log(np.empty(0))] * self.images
        if self.trajectories:
            profile, logs = self.trajectories.logs(self.outline)
        digest = self.digest()
        return [
            Entry(Label(digest, profile, prompt, seed), log, embeddings)
            for (prompt, embeddings), seed, log in zip(self.prompts, self.seeds, logs, strict=True)
        ]
