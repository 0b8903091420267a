"""Honest and forged logs for the replay benchmark."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from provider_client.diffusion.model import Model
from sentinel_core.documents.request import Trial
from sentinel_core.logs.log import Log
from sentinel_core.logs.profile import Dtype, Profile

# Is given the step and the model's prediction, and gives the one to use in its place.
Tampering = Callable[[int, Tensor], Tensor]


@dataclass(frozen=True)
class Serving:
    """How a provider computes. `widened` keeps half-precision values but computes in float32."""

    dtype: torch.dtype
    batch_size: int
    autocast: Dtype | None = None
    widened: bool = False


# With the enclave's own kernels and batch size an honest log would be equal to the last bit.
SERVINGS = {
    "float32": Serving(torch.float32, 7),
    "float16": Serving(torch.float16, 4),
    "bfloat16": Serving(torch.bfloat16, 4),
    "autocast_float16": Serving(torch.float32, 4, autocast="float16"),
    "autocast_bfloat16": Serving(torch.float32, 4, autocast="bfloat16"),
    "float16_widened": Serving(torch.float16, 4, widened=True),
    "bfloat16_widened": Serving(torch.bfloat16, 4, widened=True),
}


def served(pipe: Any, serving: Serving) -> Any:
    return copy.deepcopy(pipe).to(serving.dtype)


def logs_of(
    pipe: Any,
    serving: Serving,
    profile: Profile,
    trials: Sequence[Trial],
    tampering: Tampering | None = None,
) -> list[Log]:
    """A tampered prediction goes into the sampler too, so the samples agree with it."""
    model = Model(served(pipe, serving))
    if serving.widened:
        _widen(model.pipe.unet, serving.dtype)
    if tampering:
        _tamper(model.pipe, tampering)
    with other_kernels(serving):
        made = dict(model.generate(profile, trials, profile.calls, serving.batch_size))
    return [made[position].log for position in range(len(trials))]


def invented(_: int, prediction: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randn(prediction.shape, generator=generator).to(prediction.dtype)


def smoothed(first: int, last: int) -> Tampering:
    """Over these steps, each prediction moves only a fifth of its way from the one before."""
    previous = torch.empty(0)

    def tamper(step: int, prediction: Tensor) -> Tensor:
        nonlocal previous
        previous = torch.lerp(previous, prediction, 0.2) if first <= step <= last else prediction
        return previous

    return tamper


def smoothed_afterwards(log: Log, first: int, last: int) -> Log:
    """These steps' predictions become a straight line, and the samples stay as they were."""
    prediction = log.prediction.astype("float32")
    for step in range(first, last + 1):
        share = (step - first + 1) / (last - first + 2)
        prediction[step] = (1 - share) * prediction[first - 1] + share * prediction[last + 1]
    return Log(prediction.astype(log.prediction.dtype), log.sample)


@contextmanager
def other_kernels(serving: Serving) -> Iterator[None]:
    """A context in which torch computes with other kernels than the enclave's."""
    with (
        torch.autocast("cpu", getattr(torch, serving.autocast))
        if serving.autocast
        else nullcontext(),
        sdpa_kernel(SDPBackend.MATH),
        torch.backends.mkldnn.flags(enabled=False, allow_tf32=None),
    ):
        yield


def _widen(unet: Any, dtype: torch.dtype) -> None:
    """Stands in for fused kernels, which round less often than the enclave does."""

    def widen(_: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        states = kwargs["encoder_hidden_states"].float()
        return (args[0].float(), *args[1:]), kwargs | {"encoder_hidden_states": states}

    unet.float()
    unet.register_forward_pre_hook(widen, with_kwargs=True)
    unet.register_forward_hook(lambda _, __, output: (output[0].to(dtype),))


def _tamper(pipe: Any, tampering: Tampering) -> None:
    step, last_timestep = 0, 0

    def replace(_: object, args: Any, output: Any) -> tuple[Tensor]:
        nonlocal step, last_timestep
        step, last_timestep = step + 1 if args[1] < last_timestep else 0, args[1]
        return (tampering(step, output[0]),)

    pipe.unet.register_forward_hook(replace)
