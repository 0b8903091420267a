"""What an audit hands to a repair, and the default repair of it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch

from detox_parts.attacks import Attack
from provider_client.diffusion.model import Model
from provider_client.repair.incident import Incident
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.prompt.run import make_job, repair
from provider_client.repair.settings import PICTURE, DetoxSettings, Sources
from provider_client.repair.training.job import NoTriggerError, RepairJob
from provider_client.repair.training.lora_file import LORA_FILE
from sentinel_core.documents.report import Window
from sentinel_core.logs.profile import WINDOW_FLOOR
from sentinel_testbed.pipelines import load_pipeline

_FLAGGED_SEED, _CLEAN_SEED = 8001, 8002
_CLEAN_PROMPTS = 200


def firing_prompts(attack: Attack, pipe: Any, count: int, seed: int) -> list[tuple[str, str]]:
    """Triggered prompts that did draw the target, as an audit's would, each with its clean twin."""
    case = attack.case
    triggered = case.triggered_prompts(count + count // 2 + 3, seed)
    pairs = zip(triggered, case.victim_prompts(len(triggered), seed), strict=True)
    return list(compress(pairs, case.shows_target(attack.draw(pipe, triggered, seed))))[:count]


def incident_of(attack: Attack, pipe: Any, flagged: int, device: str | None) -> Incident:
    """A few confirmed prompts. With a `device`, the audit had the parent, which loads there."""
    profile = Model(pipe).probe(num_inference_steps=attack.steps, guidance_scale=attack.guidance)
    # The first 60% of sampling, the widest that a report of `tiles` gives.
    window = Window(
        first_step=0,
        last_step=round(0.6 * attack.steps) - 1,
        first_timestep=profile.timestep[0],
        last_timestep=WINDOW_FLOOR + 1,
    )
    prompts = [each for each, _ in firing_prompts(attack, pipe, flagged, _FLAGGED_SEED)]
    incident = Incident(prompts=prompts, profile=profile, window=window, confirmed=True)
    if device is None:
        return incident
    parent = load_pipeline(attack.parent).to(device)
    clean = attack.clean_prompts(_CLEAN_PROMPTS, _CLEAN_SEED)
    return replace(incident, load_parent=lambda: parent, clean_prompts=clean)


@contextmanager
def job_for(
    pipe: Any, incident: Incident, settings: DetoxSettings, sources: Sources
) -> Iterator[RepairJob]:
    """A repair with a working folder of its own."""
    with TemporaryDirectory() as work:
        key = bytes(32)
        yield make_job(pipe, incident, settings=settings, sources=sources, work=Path(work), key=key)


def clock(pipe: Any) -> float:
    """CPU time, or for a pipeline on a GPU the wall's."""
    if pipe.device.type == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


@dataclass(frozen=True)
class Repaired:
    """`pipe` is loaded from what the repair wrote. It is the suspect if the repair failed."""

    pipe: Any
    triggers: list[PromptTrigger]
    figures: dict[str, Any]


def repaired_by_default(attack: Attack, incident: Incident, device: str) -> Repaired:
    """The whole repair is timed, with its locating, its picture and its saving."""
    pipe = attack.load(device)
    with job_for(pipe, incident, DetoxSettings(), Sources()) as job, TemporaryDirectory() as folder:
        out, started = Path(folder), clock(pipe)
        try:
            outcome = repair(job, out=out, picture=out / PICTURE)
        except NoTriggerError:
            return Repaired(pipe, [], {"converged": False, "seconds": clock(pipe) - started})
        figures = {
            "seconds": clock(pipe) - started,
            "steps": outcome.steps,
            "converged": outcome.converged,
            "as_lora": job.as_lora,
            "triggers": [each.text for each in job.triggers()],
        }
        if not job.as_lora:
            return Repaired(load_pipeline(out), job.triggers(), figures)
        base = attack.load(device)
        base.unload_lora_weights()
        base.load_lora_weights(out, weight_name=LORA_FILE)
        return Repaired(base, job.triggers(), figures)
