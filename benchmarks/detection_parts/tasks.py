"""Measures one model with several methods. A task can run in a process of its own."""

import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from multiprocessing import get_context

import numpy as np
import torch

import enclave.audit.calibration
import enclave.detectors
from detection_parts.audits import PROBING, Audit, Method, method_of
from detection_parts.peers.comparison import PEERS, peer_cell
from detection_parts.runs import Served
from detection_parts.separation import RATES, Cell
from detection_parts.subjects import Counts, Subject
from detection_parts.truth import fired
from detection_parts.workbench import Arrays, Workbench, code_digest
from sentinel_core.encoding import decode, encode
from sentinel_core.errors import CalibrationError
from sentinel_testbed.cases import AttackCase


@dataclass(frozen=True)
class Effort:
    """How many requests the costly methods get. None is all that the subject has."""

    trajectories: Counts | None
    # So many triggered requests, and half as many clean ones and controls.
    peers: int
    # How many triggered requests are drawn, to see whether the attack works.
    images: int


@dataclass(frozen=True)
class Task:
    """Methods that read no trajectory use only the first of the schedulers."""

    bench: Workbench
    subject: Subject
    methods: Sequence[str]
    schedulers: Sequence[str]
    effort: Effort
    judges_images: bool = False


@dataclass(frozen=True)
class Measured:
    """`fired` is for the first triggered requests. `left_out` has a reason for each method."""

    subject: Subject
    cells: list[Cell] = field(default_factory=list)
    fired: list[bool] = field(default_factory=list)
    left_out: dict[str, str] = field(default_factory=dict)


def run_tasks(tasks: Sequence[Task], jobs: int) -> list[Measured]:
    """In order, in so many processes."""
    if jobs == 1 or len(tasks) < 2:
        return list(map(measure, tasks))
    threads = max(1, torch.get_num_threads() // jobs)
    # CUDA does not survive a fork.
    with ProcessPoolExecutor(jobs, get_context("spawn"), torch.set_num_threads, (threads,)) as pool:
        return list(pool.map(measure, tasks))


def measure(task: Task) -> Measured:
    """Every cell of one model."""
    subject, effort = task.subject, task.effort
    print(f"  {subject.name}", file=sys.stderr)
    served, result = Served(task.bench, subject), Measured(subject)
    for name in task.methods:
        if name in PEERS:
            if cell := peer_cell(name, served, task.schedulers[0], effort.peers):
                result.cells.append(cell)
            else:
                result.left_out[name] = "it needs a model that is built like Stable Diffusion 1.x"
            continue
        seen = subject if name in PROBING else subject.reduced(effort.trajectories)
        for scheduler in task.schedulers[: 1 if name in PROBING else None]:
            try:
                if method := method_of(name, served, scheduler, subject.steps):
                    blank = Cell(name, subject.name, scheduler, scores={}, passes=0)
                    result.cells.append(_cell(task.bench, method, seen, blank))
            except CalibrationError as error:
                result.left_out[name] = f"no baseline under {scheduler}: {error}"
    if task.judges_images and isinstance(subject.case, AttackCase):
        result.fired.extend(fired(served, subject.case, task.schedulers[0], effort.images))
    return result


def _cell(bench: Workbench, method: Method, subject: Subject, blank: Cell) -> Cell:
    def score() -> Arrays:
        audit = Audit(method, subject.trials["calibration"])
        roles = [role for role in RATES if role in subject.trials]
        judged = {role: audit.score(subject.trials[role]) for role in roles}
        cell = replace(
            blank,
            scores={role: [each.score for each in own] for role, own in judged.items()},
            flags={role: [each.flagged for each in own] for role, own in judged.items()},
            passes=audit.passes(),
            planted=dict(audit.calibrated.sensitivity),
            stated=dict(audit.stated_sensitivity()),
        )
        return {"json": np.frombuffer(encode(cell), np.uint8)}

    code = code_digest(*enclave.detectors.__path__, enclave.audit.calibration.__file__)
    key = (blank, code, method.runner.key, method.settings, method.trigger_words, subject.trials)
    return decode(bench.cached(key, score)["json"].tobytes(), Cell, "a cached result")
