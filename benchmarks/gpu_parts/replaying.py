"""Logs and probes made on a device, and checked on the CPU with the inspection enclave's code."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from gpu_parts.models import Served, on_the_cpu
from inspection_enclave.replay.comparing import Comparison, ReplayedLog, compare
from inspection_enclave.replay.probes import ProbeComparer
from provider_client.diffusion.model import Model
from provider_client.diffusion.recording.recorder import record
from sentinel_core.logs.prompt import Run, prompt_bytes
from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_diffusion.parent.profile import probe_profile
from sentinel_testbed.prompts import clean_prompts
from sentinel_testbed.shipped import with_trigger

MOST_LOGS = 32


def trajectories(served: Served, count: int = 4) -> dict[str, Any]:
    """Traffic's logs, which have no seed. A forged one is the log of the prompt with a trigger."""
    prompts, enclaves = clean_prompts(count, 0), on_the_cpu(served.pipe)

    def replayed(drawn: list[str]) -> list[Comparison]:
        found = []
        entries = record(served.pipe, (drawn,), served.sampling | {"output_type": "latent"})[1]
        for prompt, entry in zip(prompts, entries, strict=True):
            profile = entry.label.profile
            assert profile.sampler is not None
            subject = ReplayedLog(
                entry.log, {"prompt": prompt}, None, False, [0, profile.calls - 1]
            )
            found.append(compare(enclaves, profile, profile.sampler, subject, 0))
        return found

    return _summary(replayed(prompts), replayed(list(map(with_trigger, prompts))))


def probes(served: Served, count: int = 4) -> dict[str, Any]:
    """The comparison with the parent: its time, what it sees, and `count` replays of each kind."""
    model, clean = Model(served.pipe), clean_prompts(MOST_LOGS, 0)
    profile = probe_profile(served.pipe, model.probe(**served.sampling))
    prompts = [prompt_bytes({"prompt": each}) for each in (*clean, *map(with_trigger, clean))]

    def probed() -> list[Any]:
        probe = ParentProbe(served.pipe, served.parent, profile, model.digest)
        return [log for _, log in probe.logs([Run(each, 0) for each in prompts])]

    logs = probed()
    # Axes: step, prompt or negative prompt, the parent's estimate or the difference from it.
    sizes = [float(np.linalg.norm(log.prediction[0, 0, 1].astype(np.float32))) for log in logs]
    pipes = (on_the_cpu(served.pipe), on_the_cpu(served.parent))
    comparer = ProbeComparer(*pipes, profile, model.digest, 0)
    honest, forged = (
        list(map(comparer.compare, prompts[:count], each)) for each in (logs, logs[len(clean) :])
    )
    return _summary(honest, forged) | {
        "seconds_per_prompt": served.seconds(probed) / len(prompts),
        "least_triggered_over_most_clean": min(sizes[len(clean) :]) / max(sizes[: len(clean)]),
    }


def _summary(honest: Sequence[Comparison], forged: Sequence[Comparison]) -> dict[str, Any]:
    def excess(each: Comparison) -> float:
        return max(each.sample_excess, each.prediction_excess)

    return {
        "honest": Counter(each.outcome for each in honest),
        "forged": Counter(each.outcome for each in forged),
        "largest_honest_excess": max(map(excess, honest)),
        "least_forged_excess": min(map(excess, forged)),
    }
