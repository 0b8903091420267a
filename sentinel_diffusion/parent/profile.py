"""What a probe logs. enclave/detectors/parent/layout.py reads it."""

from dataclasses import dataclass
from typing import Any

import torch
from msgspec.structs import replace

from sentinel_core.errors import InputError
from sentinel_core.logs.profile import Profile, make_profile
from sentinel_diffusion.backbone.families import backbone_of


@dataclass(frozen=True)
class ProbeSettings:
    """The probe's constants. A change needs a new revision of the detector."""

    # The first decides the picture, and the second sees what is only painted late. Models that
    # were distilled to one, two or four steps know both.
    timesteps: tuple[float, ...] = (999.0, 249.0)
    # Estimates are averaged down to at most this many rows and columns.
    side: int = 8
    # How many texts one model runs before the other takes over the device.
    turn: int = 256
    # How many texts' results are kept, so that a repeat costs nothing.
    remembered: int = 4096


PROBE = ProbeSettings()


def probe_profile(pipe: Any, served: Profile) -> Profile:
    """The profile of probes of a model that is served as `served` says.

    A frame's axes are: the prompt or the negative prompt; the parent's denoised estimate or the
    model's minus it; channel; row; column. What was not run is zero.
    """
    if served.sampler is None:
        raise InputError("a comparison with a parent needs a pipeline's profile, not imported logs")
    sampler = replace(served.sampler, opaque_inputs=())
    backbone = backbone_of(pipe, replace(served, sampler=sampler))
    levels = backbone.objective.at(torch.zeros(len(PROBE.timesteps)), torch.tensor(PROBE.timesteps))
    channels, *sides = backbone.shape
    return make_profile(
        prediction_type="sample",
        timestep=PROBE.timesteps,
        alpha=levels.alpha.flatten().tolist(),
        sigma=levels.sigma.flatten().tolist(),
        shape=(2, 2, channels, *(min(side, PROBE.side) for side in sides)),
        dtype=served.dtype,
        sampler=sampler,
    )
