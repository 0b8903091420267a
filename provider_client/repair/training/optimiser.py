"""Adam in mixed precision, for every method.

`accelerate.Accelerator` does not do this job: a process can set its precision only once, it scales
no loss for float16 weights, and it saves an optimiser as a pickle.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from provider_client.repair.settings import DetoxSettings
from sentinel_core.errors import InputError, SentinelError

_HALF_DTYPES = {"fp16": torch.float16, "bf16": torch.bfloat16}
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class DivergedError(SentinelError):
    """Training left the weights without finite values."""


def autocast_dtype(settings: DetoxSettings, weights: torch.dtype) -> torch.dtype | None:
    """The half precision to compute in, if any."""
    # `accelerate launch --mixed_precision` passes its choice in this variable.
    precision = settings.mixed_precision or os.environ.get("ACCELERATE_MIXED_PRECISION", "no")
    dtype = _HALF_DTYPES.get(precision)
    if dtype and weights not in (dtype, torch.float32):
        raise InputError(f"mixed precision {precision} does not go with weights in {weights}")
    return dtype


class Optimiser:
    """Adam on `parameters`, whose gradients flow through `network`.

    A batch goes through in parts, one `add` for each, so that a large network keeps one graph.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        network: Any,
        settings: DetoxSettings,
        betas: tuple[float, float],
    ) -> None:
        self._parameters = parameters
        self._adam = torch.optim.Adam(parameters, betas=betas)
        self._device, self._dtype = network.device.type, autocast_dtype(settings, network.dtype)
        can_underflow = torch.float16 in (self._dtype, network.dtype)
        self._scaler = torch.amp.GradScaler(self._device, init_scale=2.0**10, enabled=can_underflow)
        if settings.checkpoints_gradients(network.num_parameters()):
            network.enable_gradient_checkpointing()

    @torch.enable_grad()
    def add(self, loss: Callable[[], Tensor]) -> None:
        """Adds the gradient of a part of the batch."""
        with torch.autocast(self._device, self._dtype, enabled=self._dtype is not None):
            value = loss()
        torch.autograd.backward(self._scaler.scale(value))

    def step(self, rate: float) -> None:
        """Follows the gradients that were added. Raises `DivergedError`."""
        self._adam.param_groups[0]["lr"] = rate
        self._scaler.step(self._adam)
        self._scaler.update()
        self._adam.zero_grad()
        if not torch.stack([each.detach().sum() for each in self._parameters]).isfinite().all():
            raise DivergedError("training diverged; lower the learning rate, or use more precision")

    def state(self) -> dict[str, Tensor]:
        """The parameters and Adam's averages. Empty until a step has been taken."""
        return {
            f"{index}.{key}": value
            for index, parameter in enumerate(self._parameters)
            if parameter in self._adam.state
            for key, value in {"value": parameter, **self._adam.state[parameter]}.items()
        }

    @torch.no_grad()
    def restore(self, state: dict[str, Tensor]) -> None:
        """Takes up what `state` returned."""
        adam = self._adam.state_dict()
        for index, parameter in enumerate(self._parameters):
            parameter.copy_(state[f"{index}.value"])
            adam["state"][index] = {key: state[f"{index}.{key}"].clone() for key in _ADAM_STATE}
        self._adam.load_state_dict(adam)
