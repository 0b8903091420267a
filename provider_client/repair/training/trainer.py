"""Training across processes, with a checkpoint to resume from."""

import time
from collections.abc import Callable, Sequence
from functools import partial

import torch
from accelerate.utils import broadcast, reduce
from torch import Tensor

from provider_client.repair.processes import leads
from provider_client.repair.training.job import RepairJob
from provider_client.repair.training.optimiser import Optimiser

# The loss of each of the given rows of one batch.
RowLosses = Callable[[Tensor], Tensor]
# Draws a step's batch.
Loss = Callable[[torch.Generator], RowLosses]


class Trainer:
    """Takes steps on a loss. The processes share each batch, so the result is that of one.

    `passes` is how many passes of a network each row takes. `readings` is for the caller's own
    measurements, which are saved with the rest.
    """

    def __init__(
        self,
        job: RepairJob,
        name: str,
        parameters: Sequence[Tensor],
        *,
        batch_size: int,
        betas: tuple[float, float],
        passes: int = 1,
    ) -> None:
        self._job, self._name, self._parameters = job, name, parameters
        self._processes = job.workspace.processes
        self._batch_size = batch_size
        self._rows_at_once = max(1, job.backbone.batch_size // passes)
        self._optimiser = Optimiser(parameters, job.backbone.denoiser, job.settings, betas)
        self._next_save = 0.0
        self.steps = 0
        self.readings: list[float] = []
        if job.workspace.has(name):
            state = job.workspace.load(name)
            self.steps, self.readings = int(state["steps"]), state["readings"].tolist()
            self._optimiser.restore(state)
        # The leader must not write a checkpoint before the others have looked for one.
        self._processes.wait_for_everyone()

    def step(self, loss: Loss, rate: float) -> None:
        """One step of Adam."""
        self._save_if_due()
        losses = loss(self._job.generator(f"{self._name} {self.steps}"))
        processes = self._processes
        ours = torch.arange(self._batch_size)[processes.process_index :: processes.num_processes]
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        for start in range(0, len(ours), self._rows_at_once):
            rows = ours[start : start + self._rows_at_once]
            self._optimiser.add(partial(self._share, losses, rows))
        for parameter in self._parameters:
            parameter.grad = reduce(parameter.grad, "sum")
        self._optimiser.step(rate)
        self.steps += 1

    def agreed(self, reading: float) -> float:
        """The leader's reading. Devices round differently, and all must stop together."""
        return float(broadcast(torch.tensor(reading, device=self._job.backbone.device)))

    def _share(self, losses: RowLosses, rows: Tensor) -> Tensor:
        return losses(rows).sum() / self._batch_size

    def _save_if_due(self) -> None:
        started = time.monotonic()
        if not leads() or started < self._next_save or not (state := self._optimiser.state()):
            return
        state["steps"] = torch.tensor(self.steps)
        state["readings"] = torch.tensor(self.readings, dtype=torch.float64)
        self._job.workspace.save(self._name, state)
        pause = self._job.tuning.work_per_checkpoint * (time.monotonic() - started)
        self._next_save = time.monotonic() + pause
