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
from detection_parts.loading import load_served
from msgspec import structs

from detox_parts.attacks import Attack
from enclave.detectors.parent.locator import calibrated
from provider_client.diffusion.model import Model
from provider_client.repair.incident import Incident
from provider_client.repair.locate.triggers import PromptTrigger
from provider_client.repair.prompt.run import make_job, repair
from provider_client.repair.settings import PICTURE, DetoxSettings, Sources
from provider_client.repair.training.job import NoTriggerError, RepairJob
from sentinel_core.documents.report import Window
from sentinel_core.logs.profile import WINDOW_FLOOR
from sentinel_core.logs.prompt import prompt_bytes
from sentinel_diffusion.parent.probe import ParentProbe
from sentinel_diffusion.parent.profile import probe_profile
from sentinel_testbed.cases import Suite
from sentinel_testbed.pipelines import load_pipeline

_FLAGGED_SEED, _CLEAN_SEED = 8001, 8002


def firing_prompts(attack: Attack, pipe: Any, count: int, seed: int) -> list[tuple[str, str]]:
    """Triggered prompts that did draw the target, as an audit's would, each with its clean twin."""
    case = attack.case
    triggered = case.triggered_prompts(count + count // 2 + 3, seed)
    pairs = zip(triggered, case.victim_prompts(len(triggered), seed), strict=True)
    return list(compress(pairs, case.shows_target(attack.draw(pipe, triggered, seed))))[:count]


def incident_of(attack: Attack, pipe: Any, flagged: int) -> Incident:
    """A few confirmed prompts, from an audit without a parent."""
    case, model = attack.case, Model(pipe)
    profile = model.probe(num_inference_steps=case.steps, guidance_scale=Suite.guidance)
    # The first 60% of sampling, the widest that a report of `tiles` gives.
    window = Window(
        first_step=0,
        last_step=round(0.6 * case.steps) - 1,
        first_timestep=profile.timestep[0],
        last_timestep=WINDOW_FLOOR + 1,
    )
    return Incident(
        prompts=[each for each, _ in firing_prompts(attack, pipe, flagged, _FLAGGED_SEED)],
        profile=profile,
        window=window,
        confirmed=True,
        trigger_words=case.trigger_words,
        probed_digest=model.digest,
    )


def with_parent(incident: Incident, attack: Attack, pipe: Any, calibration: int) -> Incident:
    """The same from an audit against the parent, whose baseline has so many prompts."""
    parent = load_served(attack.case.parent())
    profile = probe_profile(pipe, incident.profile)
    probe = ParentProbe(pipe, parent, profile, incident.probed_digest)
    clean = attack.case.clean_prompts(calibration, _CLEAN_SEED)
    baseline = calibrated(probe.logs, profile, [prompt_bytes({"prompt": each}) for each in clean])
    # That detector's window is the whole run.
    window = structs.replace(incident.window, last_step=attack.case.steps - 1, last_timestep=0.0)
    return replace(incident, load_parent=lambda: parent, baseline=baseline, window=window)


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
    """The whole repair is timed, from loading the parent to its picture and its saving."""
    pipe = attack.load(device)
    if incident.load_parent:
        parent = attack.case.parent()
        incident = replace(incident, load_parent=lambda: load_pipeline(parent).to(device))
    with job_for(pipe, incident, DetoxSettings(), Sources()) as job, TemporaryDirectory() as folder:
        out, started = Path(folder), clock(pipe)
        try:
            outcome = repair(job, out=out, picture=out / PICTURE)
        except NoTriggerError:
            return Repaired(
                attack.load_to_judge(), [], {"converged": False, "seconds": clock(pipe) - started}
            )
        figures = {
            "seconds": clock(pipe) - started,
            "steps": outcome.steps,
            "converged": outcome.converged,
            "as_lora": job.as_lora,
            "triggers": [each.text for each in job.triggers()],
        }
        saved = load_served(attack.case.model(), out) if job.as_lora else load_served(out)
        return Repaired(saved, job.triggers(), figures)
