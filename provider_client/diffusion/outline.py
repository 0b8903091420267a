"""The profile of a pipeline whose logs cannot be captured. It can still be inspected."""

from collections.abc import Mapping
from typing import Any

from provider_client.diffusion.recording.call import PipelineCall
from provider_client.spool.file import profile_without_calls
from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Profile
from sentinel_diffusion.settings import sides


def unlogged_profile(pipe: Any, arguments: Mapping[str, Any]) -> Profile:
    try:
        call, config = PipelineCall(pipe, (), arguments), pipe.unet.config
    except (TypeError, AttributeError) as error:
        raise InputError(f"cannot describe {type(pipe).__name__}: {error}") from None
    shape = (config.in_channels, *sides(config.sample_size))
    return profile_without_calls(
        prediction_type=pipe.scheduler.config.get("prediction_type", "epsilon"),
        shape=shape,
        dtype=str(pipe.unet.dtype).removeprefix("torch."),
        sampler=call.sampler(pipe.scheduler, shape),
    )
