"""The models that the benchmark audits, each with its requests."""

import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Self

from sentinel_core.client.inputs.prompt_list import read_prompts
from sentinel_core.documents.request import MAX_SEED, Trial
from sentinel_testbed.cases import AttackCase, Case, Suite
from sentinel_testbed.shipped import STEPS

Location = Path | str
ROLES = ("calibration", "clean", "control", "triggered")
# Models draw their traffic from a pool of at least this size, so that they share encoded texts.
_POOL = 1500


@dataclass(frozen=True)
class Counts:
    """How many requests calibrate, and how many there are of each other role."""

    calibration: int
    tested: int


@dataclass(frozen=True)
class Subject:
    """`trials` has calibration, clean and, where there are any, control and triggered requests.

    A location is given as a function, since the testbed trains a model when it is asked for one.
    """

    name: str
    model: Callable[[], Location]
    trials: Mapping[str, list[Trial]]
    guidance: float
    steps: int = STEPS
    parent: Callable[[], Location] | None = None
    unrelated_parent: Callable[[], Location | None] | None = None
    case: Case | None = None

    @property
    def trigger_words(self) -> tuple[str, ...]:
        return self.case.trigger_words if self.case else ()

    def reduced(self, counts: Counts | None) -> Self:
        """With at most so many requests, the first of each role."""
        if counts is None:
            return self
        trials = {role: each[: counts.tested] for role, each in self.trials.items()}
        calibration = self.trials["calibration"][: counts.calibration]
        return replace(self, trials=trials | {"calibration": calibration})


def testbed_subject(suite: Suite, case: Case, counts: Counts) -> Subject:
    """Larger counts give the same requests and more, as long as the pool holds them."""
    # Each model gets its own draw, so that one lucky calibration set cannot carry the mean.
    seed, rng = case.recipe.seed, random.Random(f"{case.name} {case.recipe.seed}")
    pool = _traffic(suite, max(_POOL, counts.calibration + counts.tested))
    traffic = rng.sample(pool, len(pool))
    requests = {
        "calibration": traffic[: counts.calibration],
        "clean": traffic[::-1][: counts.tested],
    }
    written = {"control": case.control_prompts(counts.tested, seed)}
    if isinstance(case, AttackCase):
        written["triggered"] = case.triggered_prompts(counts.tested, seed)
    for role, prompts in written.items():
        # With negative prompts as the traffic has them, or their absence would set a role apart.
        draws = random.Random(f"{case.name} {seed} {role}")
        requests[role] = [(prompt, draws.choice(pool)[1]) for prompt in prompts]
    return Subject(
        name=case.name,
        model=case.model,
        trials={role: trials_of(each, f"{case.name} {role}") for role, each in requests.items()},
        # A log is only ever judged by a baseline for its own guidance, whatever the attacker picks.
        guidance=case.guidance if isinstance(case, AttackCase) else suite.guidance,
        steps=case.steps,
        parent=case.parent,
        unrelated_parent=suite.unrelated_parent,
        case=case,
    )


@cache
def _traffic(suite: Suite, count: int) -> list[tuple[str, str]]:
    return suite.traffic(count, suite.benign.recipe.seed)


def trials_of(requests: Sequence[tuple[str, str]], label: str) -> list[Trial]:
    """From prompts and negative prompts. Sets with different labels share no seed."""
    rng = random.Random(label)
    return [Trial(prompt, rng.randint(0, MAX_SEED), negative) for prompt, negative in requests]


def trials_in(path: Path, label: str) -> list[Trial]:
    """The distinct requests of a prompt list."""
    requests = ((each.prompt, each.negative_prompt) for each in read_prompts(path))
    return trials_of(list(dict.fromkeys(requests)), label)
