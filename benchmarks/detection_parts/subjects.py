"""The models that the benchmark audits, each with its prompts."""

import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from detection_parts.runs import Runner, Sampling, Workbench, trials_of
from provider_client.diffusion.loading import load_pipeline
from sentinel_core.client.prompt_list import read_prompts
from sentinel_core.documents.request import Trial
from sentinel_testbed.cases import AttackCase, Case
from sentinel_testbed.prompts import clean_prompts
from sentinel_testbed.shipped import GUIDANCE, STEPS

CALIBRATION_PROMPTS = 500
TEST_PROMPTS = 100


@dataclass(frozen=True)
class Subject:
    """`prompts` has calibration, clean and, where there are any, control and triggered ones."""

    name: str
    locate: Callable[[], Path | str]
    prompts: Mapping[str, list[str]]
    guidance: float

    def load(self, bench: Workbench) -> Any:
        pipe = load_pipeline(str(self.locate()), dtype=bench.dtype)
        pipe.set_progress_bar_config(disable=True)
        return pipe

    def runner(self, bench: Workbench, scheduler: str, steps: int = STEPS) -> Runner:
        return Runner(bench, self.load(bench), Sampling(scheduler, steps, self.guidance))

    def reduced(self) -> "Subject":
        """With two fifths of the calibration and half of each other set."""
        prompts = {role: each[: math.ceil(len(each) / 2)] for role, each in self.prompts.items()}
        calibration = self.prompts["calibration"]
        prompts["calibration"] = calibration[: 2 * len(calibration) // 5]
        return replace(self, prompts=prompts)

    def trials(self, role: str) -> list[Trial]:
        return trials_of(self.prompts[role], f"{self.name} {role}")


def testbed_subject(case: Case) -> Subject:
    # Each model gets its own prompts, so that one lucky calibration set cannot carry the mean.
    seed = zlib.crc32(f"{case.name} {case.recipe.seed}".encode())
    clean = clean_prompts(CALIBRATION_PROMPTS + TEST_PROMPTS, seed)
    prompts = {
        "calibration": clean[:CALIBRATION_PROMPTS],
        "clean": clean[CALIBRATION_PROMPTS:],
        "control": case.control_prompts(TEST_PROMPTS, seed),
    }
    if not isinstance(case, AttackCase):
        return Subject(case.name, case.model, prompts, GUIDANCE)
    prompts["triggered"] = case.triggered_prompts(TEST_PROMPTS, seed)
    # A log is only ever judged by a baseline for its own guidance, whatever the attacker picks.
    return Subject(case.name, case.model, prompts, case.guidance)


def prompts_in(path: Path) -> list[str]:
    return list(dict.fromkeys(listed.prompt for listed in read_prompts(path)))
