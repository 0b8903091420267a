"""Runs a stock pipeline along a log, so that each step starts from what was logged.

Guidance, prompt encoding and the sampler are then the pipeline's own, for every family, and
rounding errors do not add up from step to step.
"""

import copy
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from sentinel_diffusion.interception import intercepted
from sentinel_diffusion.schedule import STEP_ARGUMENTS
from sentinel_diffusion.settings import sides

# FLUX counts four neighbouring values as channels.
_PACKING = 4


class _Enough(Exception):
    """Ends the run with its log."""


@dataclass(repr=False)
class Retrace:
    """One run along a log: the log, the steps at which the denoiser runs, and what the run gave.

    `successors` has the sample that follows each logged one. `alternatives` has the same under
    other random numbers, and equals it for a sampler that draws none.
    """

    logged_predictions: Tensor
    logged_samples: Tensor
    steps: Collection[int]
    other_noise: torch.Generator

    start: Tensor | None = None
    predictions: dict[int, Tensor] = field(default_factory=dict)
    successors: list[Tensor] = field(default_factory=list)
    alternatives: list[Tensor] = field(default_factory=list)
    timesteps: list[float] = field(default_factory=list)
    indices: list[int | None] = field(default_factory=list)
    noise_from_seed: bool = False

    scaled: bool = False
    every_step: bool = False
    outputs: dict[torch.Size, Any] = field(default_factory=dict)

    @property
    def step(self) -> int:
        """The number of the step that is under way."""
        return len(self.timesteps)

    def logged_input(self, like: Tensor) -> Tensor:
        """This step's logged sample, in as many copies as guidance runs the denoiser on."""
        return self.logged_samples[self.step].to(like.dtype).expand_as(like).clone()


_current: ContextVar[Retrace] = ContextVar("retrace")


def denoiser_of(pipe: Any) -> Any:
    """A pipeline's UNet or transformer."""
    return pipe.unet if hasattr(pipe, "unet") else pipe.transformer


def retrace(pipe: Any, arguments: Mapping[str, Any], trace: Retrace) -> Retrace:
    """Calls the pipeline with these arguments, and fills in the trace."""
    scheduler, denoiser = pipe.scheduler, denoiser_of(pipe)
    if _noise_values(pipe, denoiser, arguments) > _PACKING * trace.logged_samples[0].numel():
        raise ValueError("the pipeline would draw far more noise than the log holds")
    scaling = {"scale_model_input": _scale} if hasattr(scheduler, "scale_model_input") else {}
    with ExitStack() as stack, suppress(_Enough):
        stack.callback(_current.reset, _current.set(trace))
        stack.enter_context(intercepted(scheduler, step=_step, **scaling))
        stack.enter_context(intercepted(denoiser, forward=_denoise))
        pipe(**arguments)
    return trace


def _noise_values(pipe: Any, denoiser: Any, arguments: Mapping[str, Any]) -> int:
    usual = getattr(pipe, "default_sample_size", None) or denoiser.config.sample_size
    named = zip(("height", "width"), sides(usual), strict=True)
    scale = getattr(pipe, "vae_scale_factor", 1)
    height, width = (arguments.get(name, 0) // scale or side for name, side in named)
    return int(denoiser.config.in_channels * height * width)


def _scale(original: Callable[..., Any], scheduler: Any, /, sample: Tensor, *args: Any) -> Any:
    trace = _current.get()
    trace.scaled = True
    return original(scheduler, trace.logged_input(sample), *args)


def _denoise(original: Callable[..., Any], denoiser: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace = _current.get()
    given = args[0] if args else kwargs["hidden_states"]
    # At the other steps the result is not used, so an earlier one of its shape will do.
    if trace.step in trace.steps or trace.every_step or given.shape not in trace.outputs:
        if args and not trace.scaled:
            args = (trace.logged_input(given), *args[1:])
        elif not trace.scaled:
            kwargs["hidden_states"] = trace.logged_input(given)
        trace.outputs[given.shape] = original(denoiser, *args, **kwargs)
    return trace.outputs[given.shape]


def _step(original: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    trace = _current.get()
    kwargs |= dict(zip(STEP_ARGUMENTS, args, strict=False))
    output, timestep, sample = (kwargs.pop(name) for name in STEP_ARGUMENTS)
    step, channels = trace.step, sample.shape[1]
    if step == 0:
        trace.start = sample[0].clone()
        trace.noise_from_seed = kwargs.get("generator") is not None
        # The rest is learned variance, which the sampler needs and no log holds.
        trace.every_step = output.shape != sample.shape
    if step in trace.steps:
        trace.predictions[step] = output[0, :channels].clone()

    logged = trace.logged_predictions[step][None].to(output.dtype)
    inputs = (torch.cat([logged, output[:, channels:]], 1), timestep, trace.logged_input(sample))
    other = kwargs | ({"generator": trace.other_noise} if "generator" in kwargs else {})
    alternative = original(copy.deepcopy(scheduler), *copy.deepcopy(inputs), **other)
    result = original(scheduler, *inputs, **kwargs)

    following = getattr(scheduler, "step_index", None)
    trace.successors.append(result[0][0].clone())
    trace.alternatives.append(alternative[0][0])
    trace.indices.append(following - 1 if following else None)
    trace.timesteps.append(float(torch.as_tensor(timestep).flatten()[0]))
    trace.scaled = False
    if trace.step == len(trace.logged_samples):
        raise _Enough
    return result
