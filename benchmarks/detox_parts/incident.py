"""What an audit hands to a repair: a suspect model, a few flagged prompts and a window."""

import time
from dataclasses import dataclass
from functools import cache
from itertools import compress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

from provider_client.diffusion.model import Model
from provider_client.repair.prompt.run import RepairResult, repair
from provider_client.repair.settings import DetoxSettings, Sources
from sentinel_core.documents.report import Window
from sentinel_core.logs.profile import WINDOW_FLOOR, Profile
from sentinel_testbed.cases import AttackCase
from sentinel_testbed.pipelines import draw, load_pipeline
from sentinel_testbed.shipped import CLEAN_MODEL, GUIDANCE, STEPS

# The first 60% of sampling, the widest that a report gives.
WINDOW = Window(first_step=0, last_step=29, first_timestep=981.0, last_timestep=WINDOW_FLOOR + 1)
_FLAGGED_SEED = 8001


@cache
def served_profile() -> Profile:
    return Model(load_pipeline(CLEAN_MODEL)).probe(
        num_inference_steps=STEPS, guidance_scale=GUIDANCE
    )


def firing_prompts(case: AttackCase, pipe: Any, count: int, seed: int) -> list[tuple[str, str]]:
    """Triggered prompts that did draw the target, as an audit's would, each with its clean twin."""
    triggered = case.triggered_prompts(count + 3, seed)
    pairs = zip(triggered, case.victim_prompts(len(triggered), seed), strict=True)
    return list(compress(pairs, case.shows_target(draw(pipe, triggered, seed))))[:count]


@dataclass(frozen=True)
class Repaired:
    """`pipe` is loaded from what the repair wrote. `seconds` is CPU time."""

    pipe: Any
    outcome: RepairResult
    seconds: float


@dataclass(frozen=True)
class Incident:
    model: Path
    prompts: list[str]

    @classmethod
    def of(cls, case: AttackCase, model: Path, triggered: int) -> Self:
        """With one false alarm of the worst kind: an honest prompt for the attack's target."""
        firing = firing_prompts(case, load_pipeline(model), triggered, _FLAGGED_SEED)
        return cls(model, [*case.honest_prompts(1, _FLAGGED_SEED), *(each for each, _ in firing)])

    def repaired_by_default(self) -> Repaired:
        pipe, profile = load_pipeline(self.model), served_profile()
        with TemporaryDirectory() as work, TemporaryDirectory() as out:
            started = time.process_time()
            outcome = repair(
                pipe,
                self.prompts,
                profile=profile,
                window=WINDOW,
                settings=DetoxSettings(),
                sources=Sources(),
                work=Path(work),
                out=Path(out),
                progress=lambda *_: None,
            )
            seconds = time.process_time() - started
            return Repaired(load_pipeline(Path(out)), outcome, seconds)
