"""Short ways to probe a pair of pipelines."""

import numpy as np

from sentinel_core.logs.profile import Sampler, make_profile
from sentinel_core.logs.prompt import Run, prompt_bytes
from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_diffusion.parent.profile import probe_profile
from sentinel_diffusion.settings import call_signature, changed_config


def request(prompt="", **texts):
    return prompt_bytes({"prompt": prompt, **texts})


def served(pipe, side=16, dtype="float32", **arguments):
    arguments = {"height": side, "width": side, "guidance_scale": 3, **arguments}
    if "max_sequence_length" in call_signature(pipe).parameters:
        arguments["max_sequence_length"] = 8
    sampler = Sampler(
        pipeline=type(pipe).__name__,
        takes_prompt=True,
        scheduler=type(pipe.scheduler).__name__,
        scheduler_config=changed_config(pipe.scheduler),
        arguments=arguments,
    )
    return make_profile(
        prediction_type="epsilon",
        timestep=[],
        alpha=[],
        sigma=[],
        shape=[1],
        dtype=dtype,
        sampler=sampler,
    )


def probe_of(pipe, parent, digest="0" * 64, **settings):
    return ParentProbe(pipe, parent, probe_profile(pipe, served(pipe, **settings)), digest)


def logs_of(probe, prompts, **options):
    logs = dict(probe.logs([Run(each, seed) for seed, each in enumerate(prompts)], **options))
    return [logs[at] for at in range(len(prompts))]


def frames_of(probe, prompts, **options):
    """By prompt, step, side, parent or difference, and then the picture's axes."""
    return np.stack([log.prediction for log in logs_of(probe, prompts, **options)])
