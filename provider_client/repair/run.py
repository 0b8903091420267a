"""From a verified report to a repaired model in a new folder, once."""

import os
import shutil
from contextlib import nullcontext
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from provider_client.ledger import ModelLocation, RepairEnding
from provider_client.locking import exclusively
from provider_client.provider import Provider
from provider_client.repair.finding import OpenedFinding, OpenedTrigger, open_finding
from provider_client.repair.processes import leads
from provider_client.repair.record import FILE_NAME, RepairRecord
from provider_client.repair.settings import PICTURE, DetoxSettings, Sources
from sentinel_core.documents.request import Offer
from sentinel_core.documents.signing import Signed, sign
from sentinel_core.encoding import encode, sha256
from sentinel_core.errors import InputError
from sentinel_core.files import PathLike, write_atomically
from sentinel_core.progress import Progress, silently


def detox_model(
    provider: Provider,
    report: PathLike,
    model: str | Path | None = None,
    *,
    out: PathLike | None = None,
    settings: DetoxSettings | None = None,
    sources: Sources | None = None,
    device: str | None = None,
    progress: Progress = silently,
    announced: bool = True,
) -> RepairEnding | None:
    """Repairs a copy of the model that a `suspect` report is about. Run again, it resumes.

    `model` is a folder or a hub name, by default as described. Among the processes of
    `accelerate launch`, all but the first return None.
    """
    finding = open_finding(provider, report)
    job = _RepairRun(
        provider, finding, model, out, settings or DetoxSettings(), sources or Sources()
    )
    with exclusively(provider.home, f"repair-{job.digest}") if leads() else nullcontext():
        ended = provider.ledger.repair_ending(job.digest)
        if ended and ended.model:
            raise InputError(f"this report was already used, for the repair in {ended.model}")
        if not job.out.exists():
            job.train(device, progress)
        if not leads():
            return None
        ending = job.conclude(Path(report))
        provider.ledger.end_repair(job.digest, ending, announced=announced)
        shutil.rmtree(job.private / "work", ignore_errors=True)
        return ending


class _RepairRun:
    def __init__(
        self,
        provider: Provider,
        finding: OpenedFinding | OpenedTrigger,
        model: str | Path | None,
        out: PathLike | None,
        settings: DetoxSettings,
        sources: Sources,
    ) -> None:
        self._provider, self._finding = provider, finding
        self._settings, self._sources = settings, sources
        self._request = finding.verified.request
        self._parent = provider.models.location(self._request, model)
        self.digest = finding.verified.report.request_digest
        # The picture shows private prompts, so it stays out of a folder that may be published.
        self.private = (provider.home / "repairs" / self._request.name).resolve()
        self.out = Path(out).resolve() if out else self.private / "model"
        if self.out.is_relative_to(self._parent.location):
            raise InputError("the repair must not be written into the folder of the suspect model")
        if isinstance(finding, OpenedTrigger) and sources != Sources():
            raise InputError("a trigger in the noise is removed without a reference or variants")
        if self._parent.lora:
            raise InputError("this model is served with a LoRA; fuse it, and audit the fused model")

    def train(self, device: str | None, progress: Progress) -> None:
        loaded = self._provider.models.requested_model(self._request, self._parent.location, device)
        finding, staging = self._finding, self.out.with_name(f".{self.out.name}.partial")
        # Only a run with the same inputs may resume from what another one left.
        inputs = encode([self._settings, str(self._sources), finding.verified.report.result_digest])
        work = self.private / "work" / sha256(inputs)[:16]
        for folder in (self.private.parent, self.private, work.parent, work):
            folder.mkdir(mode=0o700, exist_ok=True)
        if leads():
            shutil.rmtree(staging, ignore_errors=True)
            staging.mkdir(parents=True)
        steps, converged = self._repair(loaded.pipe, work, staging, progress)
        if not leads():
            return
        del loaded
        self._seal(staging, steps, converged)
        os.sync()
        staging.rename(self.out)

    def conclude(self, report: Path) -> RepairEnding:
        """Works from the folder alone, so it also finishes a run that died after the rename."""
        provider, key = self._provider, self._provider.identity.card.key
        has_record = (self.out / FILE_NAME).exists()
        record = (
            Signed.load(self.out / FILE_NAME).verify(RepairRecord, [key]) if has_record else None
        )
        if record is None or record.request_digest != self.digest:
            raise InputError(f"{self.out} exists; a repair goes into a new folder")
        where = self._location(self.out, lora=record.settings["lora"])
        provider.ledger.remember_model(record.model_digest, where)
        offer = Offer(
            model_digest=record.model_digest,
            provider=key,
            profiles=self._request.profiles,
            encoder=next(iter(self._request.encoders), None),
        )
        return RepairEnding(
            request=self._request.name,
            report=str(report.resolve()),
            simulated=record.simulated,
            model=str(self.out),
            offer=str(provider.publish(offer, self.private / "offer.json")),
            picture=str(self.private / PICTURE),
            model_digest=record.model_digest,
            converged=record.converged,
        )

    def _repair(
        self, pipe: Any, work: Path, out: Path, progress: Progress
    ) -> tuple[int, bool | None]:
        """Returns the steps that it took, and whether its own check found the trigger gone."""
        from provider_client.repair.prompt.run import make_job, repair
        from sentinel_diffusion.schedule import scheduler_of

        finding, settings = self._finding, self._settings
        if isinstance(finding, OpenedFinding):
            job = make_job(
                pipe,
                finding.incident,
                settings=settings,
                sources=self._sources,
                work=work,
                key=self._provider.identity.derive("repair"),
                progress=progress,
            )
            outcome = repair(job, out=out, picture=self.private / PICTURE)
            return outcome.steps, outcome.converged
        (sampler,) = (profile.sampler for profile in self._request.profiles)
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
        from provider_client.diffusion.model import Model

        # Loaded anew: this shows that the folder opens, and gives the digest that a server gets.
        where = self._location(staging, lora=self._settings.lora)
        repaired = Model.load(where.location, dtype=where.dtype, lora=where.lora, device="cpu")
        verified = self._finding.verified
        record = RepairRecord(
            model_digest=repaired.digest,
            parent_digest=self._request.model_digest,
            report_digest=verified.bundle.report.digest,
            request_digest=self.digest,
            simulated=verified.report.simulated,
            settings=msgspec.to_builtins(self._settings),
            steps=steps,
            converged=converged,
            time=datetime.now(UTC),
        )
        signed = sign(record, self._provider.identity.signing_key)
        write_atomically(staging / FILE_NAME, signed.to_file())

    def _location(self, folder: Path, *, lora: bool) -> ModelLocation:
        if lora:
            return ModelLocation(self._parent.location, self._parent.dtype, str(folder))
        return ModelLocation(str(folder), self._parent.dtype)
