"""From a verified report to a repaired model in a new folder, once.

1. Open the report, and take the first model at fault that has no repair yet.
2. Train a copy of it into a staging folder. Sign a record there, and move the folder into place.
3. Enter the new model in the catalogue, write its offer, and note the repair in the ledger.
"""

import gc
import os
import shutil
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from provider_client.ledger import RepairEnding
from provider_client.provider import Provider
from provider_client.repair.finding import NoiseFinding, OpenedReport, PromptFinding, open_report
from provider_client.repair.processes import leads
from provider_client.repair.record import FILE_NAME, RepairRecord
from provider_client.repair.settings import PICTURE, DetoxSettings, Sources
from provider_client.repair.suspect import Suspect
from sentinel_core.client.locking import exclusively
from sentinel_core.documents.model import ModelParts
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.encoding import encode, sha256
from sentinel_core.errors import DamagedFileError, InputError, SentinelError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.progress import Progress, silently


def detox_model(
    provider: Provider,
    report: PathLike,
    model: str | Path | None = None,
    *,
    parent: Any = None,
    fault: str | None = None,
    out: PathLike | None = None,
    settings: DetoxSettings | None = None,
    sources: Sources | None = None,
    device: str | None = None,
    progress: Progress = silently,
    announced: bool = True,
) -> RepairEnding | None:
    """Repairs a copy of the model that a `suspect` report is about. Run again, it resumes.

    `model` is a folder or a hub name, and `parent` one of those or a pipeline. By default both
    are as described. If several models are at fault, each call repairs the next one, or the one
    whose digest starts with `fault`. Among the processes of `accelerate launch`, all but the
    first return None.
    """
    opened = open_report(provider, report)
    digest = opened.verified.report.request_digest
    with exclusively(provider.home, f"repair-{digest}") if leads() else nullcontext():
        waiting = unrepaired_models(opened)
        chosen = next((each for each in opened.models(fault) if each in waiting), None)
        if chosen is None:
            ended = _ending(opened, opened.models(fault)[0])
            raise InputError(f"this report was already used, for the repair in {ended}")
        finding = opened.finding(chosen)
        suspect = Suspect(provider, finding, model, parent, device)
        run = _RepairRun(
            provider, finding, suspect, out, settings or DetoxSettings(), sources or Sources()
        )
        if not run.out.exists():
            run.train(progress)
        if not leads():
            return None
        ending = run.conclude(Path(report))
        # The report counts as handled only with its last model.
        name = digest if len(waiting) == 1 else f"{digest} {chosen.digest}"
        provider.ledger.end_repair(name, ending, announced=announced)
        shutil.rmtree(run.private / "work", ignore_errors=True)
        return ending


def unrepaired_models(opened: OpenedReport) -> list[ModelParts]:
    """The models at fault in a report for which no repair has been written."""
    return [each for each in opened.models() if not _ending(opened, each)]


def _ending(opened: OpenedReport, model: ModelParts) -> str | None:
    """The folder of this model's repair, if it has one."""
    ledger, digest = opened.provider.ledger, opened.verified.report.request_digest
    ended = ledger.repair_ending(f"{digest} {model.digest}") or ledger.repair_ending(digest)
    return ended.model if ended else None


class _RepairRun:
    def __init__(
        self,
        provider: Provider,
        finding: PromptFinding | NoiseFinding,
        suspect: Suspect,
        out: PathLike | None,
        settings: DetoxSettings,
        sources: Sources,
    ) -> None:
        self._provider, self._finding, self._suspect = provider, finding, suspect
        self._settings, self._sources = settings, sources
        self._verified = finding.verified
        name = self._verified.request.name
        if len(self._verified.faulty_models) > 1:
            name += f"-{finding.model.digest[:8]}"
        # The picture shows private prompts, so it stays out of a folder that may be published.
        self.private = (provider.home / "repairs" / name).resolve()
        self.out = Path(out).resolve() if out else self.private / "model"
        if any(map(self.out.is_relative_to, suspect.locations())):
            raise InputError("the repair must not be written into the folder of the suspect model")
        if isinstance(finding, NoiseFinding) and sources != Sources():
            raise InputError("a trigger in the noise is removed without a reference or variants")

    def train(self, progress: Progress) -> None:
        pipe, staging = self._suspect.open(), self.out.with_name(f".{self.out.name}.partial")
        # Only a run with the same inputs may resume from what another one left.
        inputs = encode([self._settings, str(self._sources), self._verified.report.result_digest])
        work = self.private / "work" / sha256(inputs)[:16]
        for folder in (self.private.parent, self.private, work.parent, work):
            folder.mkdir(mode=0o700, exist_ok=True)
        if leads():
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
        try:
            steps, converged = self._repair(pipe, work, staging, progress)
        except SentinelError as error:
            # The same inputs would fail again, so nothing that came from users' prompts is kept.
            for folder in () if isinstance(error, DamagedFileError) else (work, staging):
                shutil.rmtree(folder, ignore_errors=True)
            raise
        if not leads():
            return
        del pipe
        self._suspect.close()
        # Pipelines hold cycles, and the repaired model is about to be loaded anew.
        gc.collect()
        self._seal(staging, steps, converged)
        os.sync()
        staging.rename(self.out)

    def conclude(self, report: Path) -> RepairEnding:
        """Works from the folder alone, so it also finishes a run that died after the rename."""
        provider, old = self._provider, self._finding.model.digest
        path, key = self.out / FILE_NAME, provider.identity.card.key
        record = Signed.load(path).verify(RepairRecord, [key]) if path.exists() else None
        ours = (self._verified.report.request_digest, old)
        if record is None or (record.request_digest, record.parent_digest) != ours:
            raise InputError(f"{self.out} exists; a repair goes into a new folder")
        digest = self._suspect.record_repair(self.out)
        if provider.models.canonical(record.model_digest) != digest:
            raise DamagedFileError(
                f"{self.out} no longer holds what the repair wrote; delete it and repair again"
            )
        return RepairEnding(
            request=self._verified.request.name,
            report=str(report.resolve()),
            simulated=record.simulated,
            model=str(self.out),
            offer=str(provider.offer_repaired(old, digest, self.private / "offer.json")),
            picture=str(self.private / PICTURE),
            model_digest=digest,
            converged=record.converged,
        )

    def _repair(
        self, pipe: Any, work: Path, out: Path, progress: Progress
    ) -> tuple[int, bool | None]:
        """Returns the steps that it took, and whether its own check found the trigger gone."""
        from provider_client.repair.prompt.run import make_job, repair
        from sentinel_diffusion.schedule import scheduler_of

        finding, settings = self._finding, self._settings
        if isinstance(finding, PromptFinding):
            job = make_job(
                pipe,
                self._suspect.incident(finding),
                settings=settings,
                sources=self._sources,
                work=work,
                key=self._provider.identity.derive("repair"),
                progress=progress,
            )
            outcome = repair(job, out=out, picture=self.private / PICTURE)
            return outcome.steps, outcome.converged
        (sampler,) = (profile.sampler for profile in self._verified.request.profiles)
        if not (leads() and sampler):
            return 0, None
        from provider_client.repair.noise.removal import remove_trigger

        pipe.scheduler = scheduler_of(sampler)
        removal = remove_trigger(
            pipe,
            finding.trigger,
            settings=settings,
            out=out,
            picture=self.private / PICTURE,
            progress=progress,
        )
        return removal.steps, removal.converged

    def _seal(self, staging: Path, steps: int, converged: bool | None) -> None:
        verified = self._verified
        record = RepairRecord(
            model_digest=self._suspect.digest_of_repair(staging),
            parent_digest=self._finding.model.digest,
            report_digest=verified.bundle.report.digest,
            request_digest=verified.report.request_digest,
            simulated=verified.report.simulated,
            settings=msgspec.to_builtins(self._settings),
            steps=steps,
            converged=converged,
            time=datetime.now(UTC),
        )
        signed = sign(record, self._provider.identity.signing_key)
        write_atomically(staging / FILE_NAME, signed.to_file())
