"""Adam across processes, with mixed precision and a checkpoint to resume from."""

import time
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from provider_client.repair.training.job import RepairJob
from sentinel_core.errors import SentinelError

# Draws a step's batch, and returns the loss of each of the given rows of it.
Lesson = Callable[[torch.Generator], Callable[[Tensor], Tensor]]

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")
# Training runs this many times as long as the last checkpoint took to write, before the next.
_WORK_PER_SAVE = 20


class DivergedError(SentinelError):
    """Training left the weights without finite values."""


class Trainer:
    """The processes share each batch, so their number changes the speed and not the result.

    `readings` is for the caller's own measurements, which are saved with the rest.
    """

    def __init__(
        self,
        job: RepairJob,
        name: str,
        parameters: Sequence[Tensor],
        *,
        batch_size: int,
        betas: tuple[float, float] = (0.9, 0.999),
    ) -> None:
        self._job, self._name, self._parameters = job, name, parameters
        self._processes = job.workspace.processes
        self._batch_size = batch_size
        self._optimiser = torch.optim.Adam(parameters, betas=betas)
        self._dtype = job.autocast
        self._device = job.backbone.device.type
        can_underflow = torch.float16 in (self._dtype, job.backbone.denoiser.dtype)
        self._scaler = torch.amp.GradScaler(self._device, init_scale=2.0**10, enabled=can_underflow)
        self._next_save = 0.0
        self.steps = 0
        self.readings: list[float] = []
        if job.workspace.has(name):
            self._resume(job.workspace.load(name))
        # The main process must not write a checkpoint before the others have looked for one.
        self._processes.wait_for_everyone()

    def step(self, lesson: Lesson, rate: float) -> None:
        self._save_if_due()
        losses = lesson(self._job.generator(f"{self._name} {self.steps}"))
        processes = self._processes
        ours = torch.arange(self._batch_size)[processes.process_index :: processes.num_processes]
        for parameter in self._parameters:
            parameter.grad = torch.zeros_like(parameter)
        # An example takes two passes. Gradients add up, so a large model sees few at a time.
        size = max(1, self._job.backbone.batch_size // 2)
        for start in range(0, len(ours), size):
            with torch.autocast(self._device, self._dtype, enabled=self._dtype is not None):
                loss = losses(ours[start : start + size]).sum() / self._batch_size
            torch.autograd.backward(self._scaler.scale(loss))
        if processes.num_processes > 1:
            for parameter in self._parameters:
                torch.distributed.all_reduce(parameter.grad)
        self._optimiser.param_groups[0]["lr"] = rate
        self._scaler.step(self._optimiser)
        self._scaler.update()
        self._optimiser.zero_grad()
        self.steps += 1
        if not torch.stack([each.detach().sum() for each in self._parameters]).isfinite().all():
            raise DivergedError("training diverged; lower the learning rate, or use more precision")

    def agreed(self, reading: float) -> float:
        """The main process's reading. Devices round differently, and all must stop together."""
        shared = torch.tensor(reading, device=self._job.backbone.device)
        if self._processes.num_processes > 1:
            torch.distributed.broadcast(shared, 0)
        return float(shared)

    def _save_if_due(self) -> None:
        started = time.monotonic()
        if not self._processes.is_main_process or started < self._next_save:
            return
        if len(self._optimiser.state) < len(self._parameters):
            return
        state = {
            "steps": torch.tensor(self.steps),
            "readings": torch.tensor(self.readings, dtype=torch.float64),
        }
        for index, parameter in enumerate(self._parameters):
            state[f"{index}"] = parameter
            state |= {
                f"{index}.{key}": self._optimiser.state[parameter][key] for key in _ADAM_STATE
            }
        self._job.workspace.save(self._name, state)
        self._next_save = started + (1 + _WORK_PER_SAVE) * (time.monotonic() - started)

    @torch.no_grad()
    def _resume(self, state: dict[str, Tensor]) -> None:
        self.steps, self.readings = int(state["steps"]), state["readings"].tolist()
        optimiser = self._optimiser.state_dict()
        for index, parameter in enumerate(self._parameters):
            parameter.copy_(state[f"{index}"])
            optimiser["state"][index] = {
                key: state[f"{index}.{key}"].clone() for key in _ADAM_STATE
            }
        self._optimiser.load_state_dict(optimiser)
