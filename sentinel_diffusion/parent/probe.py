"""Runs a model and its parent on the same latents, and logs their denoised estimates.

1. The model estimates the picture from pure noise. That estimate is noised again to the next
   timestep, and the model estimates once more. A negative prompt gets only the first step.
2. The parent estimates from the very same inputs, with its own text encoders.
3. The log holds the parent's estimates and the model's difference from them, averaged down.
"""

import hashlib
from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d

from sentinel_core.errors import InputError
from sentinel_core.logs.log import Array, Log, numpy_dtype
from sentinel_core.logs.profile import Profile
from sentinel_core.logs.prompt import Run
from sentinel_diffusion import digest
from sentinel_diffusion.backbone.base import Backbone, Text, joined
from sentinel_diffusion.backbone.families import backbone_of
from sentinel_diffusion.backbone.objective import Objective
from sentinel_diffusion.extras import without_extras
from sentinel_diffusion.parent.comparable import require_comparable, same_text_encoding
from sentinel_diffusion.parent.conditioning import Conditioning, Embeddings, conditionings, encoded
from sentinel_diffusion.parent.loras import require_removable_loras, without_loras
from sentinel_diffusion.parent.profile import PROBE, probe_profile
from sentinel_diffusion.seeded_noise import require_known_noise

# A conditioning, and how many of the probe's steps it gets.
_Job = tuple[Conditioning, int]


class ParentProbe:
    """Makes the logs of the detector `parent`. `passes` counts both denoisers' passes so far.

    All runs start from one noise, whatever their seeds, which makes honest differences
    predictable. It follows from `model_digest`, so nobody knows it while they train the model.
    If `parent_pipe` is `pipe`, the parent is that pipeline with its LoRAs switched off.
    """

    def __init__(
        self, pipe: Any, parent_pipe: Any, profile: Profile, model_digest: str | None = None
    ) -> None:
        require_comparable(pipe, parent_pipe)
        if (own := probe_profile(pipe, profile)).id != profile.id:
            raise InputError(f"this is not the model's probe profile: {profile.differences(own)}")
        self.profile = profile
        self.passes = 0
        self._model, self._parent = backbone_of(pipe, profile), backbone_of(parent_pipe, profile)
        if parent_pipe is not pipe:
            # A fine-tune may predict v where its parent predicts the noise.
            self._parent.objective = Objective(parent_pipe.scheduler)
        else:
            require_removable_loras(pipe)
        self._same_encoding = same_text_encoding(pipe, parent_pipe)
        require_known_noise("float32")
        key = hashlib.sha256(f"probe {model_digest or digest.model_digest(pipe)}".encode())
        generator = torch.Generator().manual_seed(int.from_bytes(key.digest()[:7]))
        self._noise = self._model.noise(1, generator).cpu()
        self._known: OrderedDict[_Job, Array] = OrderedDict()

    def logs(
        self,
        runs: Sequence[Run],
        batch_size: int | None = None,
        embeddings: Embeddings | None = None,
    ) -> Iterator[tuple[int, Log]]:
        """Each run's position and log, in order. `embeddings` gives a fingerprint's tensor."""
        for start in range(0, len(runs), PROBE.turn):
            jobs = [self._jobs(run.prompt) for run in runs[start : start + PROBE.turn]]
            distinct = dict.fromkeys(job for sides in jobs for job in sides)
            if new := [job for job in distinct if job not in self._known]:
                try:
                    self._known.update(self._compare(new, batch_size, embeddings))
                except torch.OutOfMemoryError:
                    raise InputError(
                        "out of device memory; lower --batch-size, or offload both models"
                    ) from None
            logs = [self._log(sides) for sides in jobs]
            while len(self._known) > PROBE.remembered:
                self._known.popitem(last=False)
            yield from enumerate(logs, start)

    def _jobs(self, prompt: bytes) -> list[_Job]:
        positive, negative = conditionings(prompt)
        return [(positive, self.profile.calls), *([(negative, 1)] if negative else [])]

    def _log(self, sides: Sequence[_Job]) -> Log:
        frames = np.zeros((self.profile.calls, *self.profile.shape), np.float32)
        for side, job in enumerate(sides):
            self._known.move_to_end(job)
            frames[: job[1], side] = self._known[job]
        return Log(frames.astype(numpy_dtype(self.profile.dtype)))

    @torch.no_grad()
    def _compare(
        self, jobs: Sequence[_Job], batch_size: int | None, embeddings: Embeddings | None
    ) -> dict[_Job, Array]:
        """For each job: step; parent or difference; channel; row; column."""
        wanted = [conditioning for conditioning, _ in jobs]
        blank = torch.zeros_like(self._noise[0])
        # A job's pictures start with a blank one, and each step starts from the one before.
        pictures = [[blank] for _ in jobs]
        with self._turn(self._model, batch_size):
            texts = encoded(self._model, wanted, embeddings)
            for step, rows in self._batches(self._model, jobs, texts):
                made = self._estimate(self._model, step, rows, pictures, texts)
                for row, picture in zip(rows, made, strict=True):
                    pictures[row].append(picture)

        frames: list[list[Tensor]] = [[] for _ in jobs]
        with self._turn(self._parent, batch_size):
            if not self._same_encoding:
                texts = encoded(self._parent, wanted, embeddings)
            for step, rows in self._batches(self._parent, jobs, texts):
                made = self._estimate(self._parent, step, rows, pictures, texts)
                for row, picture in zip(rows, made, strict=True):
                    pair = torch.stack([picture, pictures[row][step + 1] - picture])
                    frames[row].append(adaptive_avg_pool2d(pair, self.profile.shape[-2:]))  # type: ignore[arg-type]
        return {job: torch.stack(each).numpy() for job, each in zip(jobs, frames, strict=True)}

    def _batches(
        self, backbone: Backbone, jobs: Sequence[_Job], texts: Sequence[Text]
    ) -> Iterator[tuple[int, list[int]]]:
        for step in range(self.profile.calls):
            # Embeddings that a caller made differ in length.
            alike = defaultdict(list)
            for row, (_, steps) in enumerate(jobs):
                if step < steps:
                    alike[texts[row]["states"].shape].append(row)
            for rows in alike.values():
                for start in range(0, len(rows), backbone.batch_size):
                    yield step, rows[start : start + backbone.batch_size]

    def _estimate(
        self,
        backbone: Backbone,
        step: int,
        rows: Sequence[int],
        pictures: Sequence[Sequence[Tensor]],
        texts: Sequence[Text],
    ) -> Tensor:
        objective, device = backbone.objective, backbone.device
        start = torch.stack([pictures[row][step] for row in rows]).to(device)
        timestep = torch.tensor(self.profile.timestep[step])
        noised = objective.noised(start, self._noise.to(device), timestep)
        output = backbone.predict(noised, joined(*(texts[row] for row in rows)))
        self.passes += len(rows)
        return objective.estimates(noised, output)[0].cpu()

    @contextmanager
    def _turn(self, backbone: Backbone, batch_size: int | None) -> Iterator[None]:
        """One model's use of the device, which it leaves again if it is offloaded."""
        is_own_parent = backbone is self._parent and backbone.pipe is self._model.pipe
        usual = backbone.batch_size
        backbone.batch_size = batch_size or usual
        try:
            with (
                without_extras(backbone.pipe),
                without_loras(backbone.pipe) if is_own_parent else nullcontext(),
            ):
                yield
        finally:
            backbone.batch_size = usual
            backbone.pipe.maybe_free_model_hooks()
