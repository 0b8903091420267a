"""Which log stands for each sample: its own run where that fits a baseline, or else a rerun.

Under a parent, every sample is run again as a probe, and its own run goes along if it fits.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from enclave.audit.confirmation_plan import seeded
from enclave.audit.scorer import confirmer_of
from enclave.detectors.registry import make_detector
from provider_client.spool.file import Label
from provider_client.spool.store import Spool
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.request import Target, Trial
from sentinel_core.encoding import encode
from sentinel_core.logs.log import extent_of
from sentinel_core.logs.prompt import Run, derived_seed, prompt_texts, rerun_prompt

LOST = "the spool file is damaged, or could not be written"


@dataclass(frozen=True, repr=False)
class Slot:
    """A target as the provider sees it: with its model, its trigger words and what can be done."""

    target: Target
    model: ModelParts
    trigger_words: tuple[str, ...]
    can_run: bool


@dataclass(frozen=True, repr=False)
class Job:
    """A log that is made here, and where it is kept."""

    target: Target
    model: ModelParts
    run: Run
    path: Path


@dataclass(frozen=True, repr=False)
class Check:
    """A log in the spool, and the position of the target that scores it."""

    target: int
    path: Path
    # Set if the log is made here, and not captured.
    job: Job | None = None


@dataclass(frozen=True, repr=False)
class Sample:
    """One sample of a stream. Without a `log`, it goes unchecked, and `cause` says why."""

    prompt: bytes = b""
    seed: int | None = None
    log: Check | None = None
    rerun: bool = False
    own_run: Check | None = None
    calibration_runs: Sequence[Job] = field(default=())
    cause: str = ""
    flagged_before: bool = False

    @property
    def jobs(self) -> list[Job]:
        own = [self.log.job] if self.log and self.log.job else []
        return [*own, *self.calibration_runs]


class Assigner:
    """Assigns samples to the `slots` of one block. Logs to be made get paths in `folder`."""

    def __init__(
        self,
        slots: Sequence[Slot],
        spool: Spool,
        request_digest: str,
        folder: str,
        *,
        canonical: Callable[[str], str] = str,
    ) -> None:
        self._slots, self._spool, self._digest, self._folder = slots, spool, request_digest, folder
        self._canonical = canonical
        self._calls = [extent_of(each.target.detector, each.target.profile).calls for each in slots]
        self._by_model: dict[str, list[int]] = {}
        for index, slot in enumerate(slots):
            self._by_model.setdefault(canonical(slot.model.digest), []).append(index)

    def trials(self, trials: Sequence[Trial], paths: Sequence[Path] = ()) -> list[Sample]:
        """The auditor's prompts under the block's one slot, with their logs at `paths` if given."""
        (slot,), samples = self._slots, []
        for position, trial in enumerate(trials):
            prompt = trial.prompt_bytes()
            run = Run(rerun_prompt(prompt, slot.trigger_words), trial.seed)
            job = self._job(slot, run)
            if paths:
                job = replace(job, path=paths[position])
            samples.append(
                Sample(prompt, trial.seed, Check(0, job.path, job), run.prompt != prompt)
            )
        return samples

    def traffic(self, path: Path, label: Label | None, *, damaged: bool = False) -> Sample:
        """A captured request, under the slots of the model that served it."""
        if label is None:
            return Sample(cause=LOST)
        candidates = self._by_model.get(self._canonical(label.model_digest), [])
        return self._assign(path, label, candidates, damaged=damaged)

    def borrowed(self, path: Path, label: Label | None, *, damaged: bool = False) -> Sample:
        """A captured request for a calibration, where any model's prompts will do."""
        return self._assign(path, label, [0], damaged=damaged) if label else Sample(cause=LOST)

    def own_target(self, label: Label) -> int | None:
        """The slot whose baseline fits this log as it was captured."""
        for index in self._by_model.get(self._canonical(label.model_digest), []):
            slot = self._slots[index]
            fits = not slot.target.detector.parent and label.profile.starts_like(
                slot.target.profile, self._calls[index]
            )
            # With a declared word, the model is meant to draw something that no baseline knows.
            if fits and not _holds(slot.trigger_words, label.prompt):
                return index
        return None

    def misfit(self, label: Label) -> str:
        """Why a log fits no slot as it was captured, for the provider's eyes."""
        own = self._by_model.get(self._canonical(label.model_digest))
        if not own:
            wanted = self._slots[0].model.digest
            return f"it is from model {label.model_digest[:16]}, not {wanted[:16]}"
        if not label.profile.has_window:
            return "the run has fewer than two logged steps"
        # Against the profile that it comes nearest to.
        differences = [self._slots[i].target.profile.differences(label.profile) for i in own]
        return min(differences, key=len) or "its prompt has a declared trigger word"

    def with_calibration_runs(self, samples: Sequence[Sample]) -> list[Sample]:
        """The first distinct prompts get the runs that set the bar of a confirmation."""
        (slot,), given = self._slots, list(samples)
        confirmer = confirmer_of(
            make_detector(slot.target.detector, slot.target.profile), slot.target
        )
        seen: set[bytes] = set()
        for position, sample in enumerate(samples if confirmer and slot.can_run else ()):
            assert confirmer
            prompt = rerun_prompt(sample.prompt, slot.trigger_words)
            if len(seen) >= confirmer.calibration_prompts:
                break
            if sample.log and prompt not in seen and any(prompt_texts(prompt).values()):
                seen.add(prompt)
                runs = seeded(confirmer.calibration_runs(prompt), self._digest, prompt)
                jobs = [self._job(slot, run) for run in runs]
                given[position] = replace(sample, calibration_runs=jobs)
        return given

    def _assign(
        self, path: Path, label: Label, candidates: Sequence[int], *, damaged: bool
    ) -> Sample:
        fitting = None if damaged else self.own_target(label)
        own = None if fitting is None else Check(fitting, path)
        probing = [index for index in candidates if self._slots[index].target.detector.parent]
        if own and not probing:
            return Sample(label.prompt, label.seed, own)
        sampler = label.profile.sampler
        # A log that was imported without its prompt has an empty one too.
        is_known = bool(label.prompt) or bool(sampler and sampler.takes_prompt)
        for index in probing or candidates:
            slot = self._slots[index]
            prompt = rerun_prompt(label.prompt, slot.trigger_words)
            if slot.can_run and is_known and self._spool.can_rerun(prompt):
                job = self._job(slot, Run(prompt, derived_seed(self._digest, prompt)))
                return Sample(label.prompt, label.seed, Check(index, job.path, job), True, own)
        if damaged:
            return Sample(cause=LOST)
        why = "its prompt is unknown" if not is_known else "its model or parent is not at hand"
        cause = f"no baseline fits, as {self.misfit(label)}; " if not own else ""
        return Sample(label.prompt, label.seed, cause=f"{cause}it cannot be run again, as {why}")

    def _job(self, slot: Slot, run: Run) -> Job:
        path = run_path(self._spool, self._folder, slot.target, slot.model, run)
        return Job(slot.target, slot.model, run, path)


def run_path(spool: Spool, folder: str, target: Target, model: ModelParts, run: Run) -> Path:
    """Where a fresh run's log is kept. Equal runs share one."""
    detector = target.detector
    what = [model.digest, target.model, target.profile.id, detector.name, detector.short]
    return spool.run_path(folder, encode([*what, run.seed]) + run.prompt)


def _holds(words: Collection[str], prompt: bytes) -> bool:
    return bool(words) and rerun_prompt(prompt, words) != rerun_prompt(prompt)
