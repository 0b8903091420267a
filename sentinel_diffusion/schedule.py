"""What a scheduler call means: its noise level, and what the model predicted."""

from collections.abc import Sequence
from typing import Any

import diffusers
import numpy as np

from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Sampler
from sentinel_diffusion.settings import signature_of

STEP_ARGUMENTS = ("model_output", "timestep", "sample")


def is_supported(scheduler: Any) -> bool:
    step_arguments = tuple(signature_of(type(scheduler).step).parameters)[1:4]
    known_noise = _is_flow(scheduler) or hasattr(scheduler, "alphas_cumprod")
    return step_arguments == STEP_ARGUMENTS and known_noise


def require_supported(scheduler: Any) -> None:
    if not is_supported(scheduler):
        raise InputError(
            f"cannot capture {type(scheduler).__name__}; write trajectory files and import them"
        )


def prediction_type(scheduler: Any) -> str:
    return "flow" if _is_flow(scheduler) else scheduler.config.get("prediction_type", "epsilon")


def on_common_scale(scheduler: Any, timesteps: Sequence[float]) -> list[float]:
    scale = 1000 / scheduler.config.get("num_train_timesteps", 1000)
    return [timestep * scale for timestep in timesteps]


def noise_levels(
    scheduler: Any, timesteps: Sequence[float], indices: Sequence[int | None]
) -> tuple[list[float], list[float]]:
    """Alpha and sigma at each call. `indices` are the calls' places in the scheduler's lists."""
    has_own_sigmas = None not in indices and not hasattr(scheduler, "sigmas_interpol")
    if has_own_sigmas and hasattr(scheduler, "sigmas"):
        level = np.array(scheduler.sigmas.tolist())[np.array(indices, int)]
    elif _is_flow(scheduler):
        level = np.array(on_common_scale(scheduler, timesteps)) / 1000
    else:
        kept = np.array(scheduler.alphas_cumprod.tolist()).clip(1e-12, 1 - 1e-12)
        level = np.exp(np.interp(timesteps, np.arange(len(kept)), np.log((1 - kept) / kept) / 2))

    if _is_flow(scheduler):
        alpha, sigma = 1 - level, level
    elif float(scheduler.init_noise_sigma) != 1:
        # Euler and its kin hand `step` the unscaled x0 + sigma * noise.
        alpha, sigma = np.ones_like(level), level
    else:
        alpha = 1 / np.hypot(level, 1)
        sigma = level * alpha
    return alpha.tolist(), sigma.tolist()


def _is_flow(scheduler: Any) -> bool:
    return (
        type(scheduler).__name__.startswith("FlowMatch")
        or scheduler.config.get("prediction_type") == "flow_prediction"
    )


def scheduler_of(sampler: Sampler) -> Any:
    return scheduler_class(sampler.scheduler)(**sampler.scheduler_config)


def scheduler_class(name: str) -> Any:
    known = {each.lower(): each for each in dir(diffusers) if each.endswith("Scheduler")}
    for suffix in ("", "scheduler", "discretescheduler", "multistepscheduler"):
        if found := known.get(name.lower() + suffix):
            return getattr(diffusers, found)
    raise InputError(f"diffusers has no scheduler {name!r}; try ddim, ddpm, euler or dpmsolver")
