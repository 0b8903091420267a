"""What a run of the benchmark measures."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from detection_parts.audits import PROBING, WATCHING
from detection_parts.peers.comparison import PEERS
from detection_parts.separation import Cell
from detection_parts.subjects import Subject
from detection_parts.tasks import Effort, Measured, Task, run_tasks
from detection_parts.workbench import Workbench
from sentinel_core.documents.request import Trial
from sentinel_testbed.cases import Suite

METHODS = (*PROBING, *WATCHING, *PEERS)


@dataclass(frozen=True, kw_only=True)
class Plan:
    """`groups` has the subjects by the testbed's groups. A model of the user's counts as near.

    `default` is the detector that an audit of these models would use.
    """

    bench: Workbench
    groups: Mapping[str, Sequence[Subject]]
    suite: Suite | None
    default: str
    methods: Collection[str]
    schedulers: Sequence[str]
    effort: Effort
    jobs: int
    drifted: Sequence[Trial]
    requests: int
    runs: int
    plots: Path | None
    # Filled in as the sections run.
    cells: dict[str, list[Cell]] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)

    @property
    def attacked(self) -> list[Subject]:
        return [each for each in self.groups["near"] if "triggered" in each.trials]

    def task(
        self,
        subject: Subject,
        methods: Sequence[str],
        *,
        all_schedulers: bool = False,
        judges_images: bool = False,
    ) -> Task:
        """With those of the methods that the user has not left out."""
        chosen = [each for each in methods if each in self.methods]
        schedulers = self.schedulers if all_schedulers else self.schedulers[:1]
        return Task(self.bench, subject, chosen, schedulers, self.effort, judges_images)

    def measure(self, tasks: Sequence[Task]) -> list[Measured]:
        results = run_tasks([task for task in tasks if task.methods], self.jobs)
        for each in results:
            name = each.subject.name
            self.left_out.update({f"{k} on {name}": why for k, why in each.left_out.items()})
        return results
