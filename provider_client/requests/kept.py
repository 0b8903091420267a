"""Notes which runs went into a report, so that a replay can ask for them again."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from provider_client.requests.planning.assignment import Sample
from provider_client.spool.store import Spool
from sentinel_core.encoding import Record
from sentinel_core.logs.prompt import Run

_BLOCKS, _EXAMINATIONS = "kept-blocks", "kept-examinations"


class KeptRun(Record, frozen=True):
    """A log's path within the spool, with its prompt, and its seed if that was prescribed."""

    path: str
    prompt: bytes
    seed: int | None


class KeptSample(Record, frozen=True):
    """A sample's log and then its calibration runs, and the path of its own run if it has one."""

    runs: tuple[KeptRun, ...] = ()
    own_run: str | None = None


class KeptExamination(Record, frozen=True):
    """The fresh runs that examined one flag, and the salt of its sample."""

    salt: bytes
    runs: tuple[KeptRun, ...]


def keep_blocks(spool: Spool, digest: str, blocks: Iterable[Sequence[Sample]]) -> None:
    """Notes the samples of each block that a calibration or an audit is about to send."""

    def kept(sample: Sample) -> KeptSample:
        if sample.log is None:
            return KeptSample()
        runs = [_kept_run(spool, job.run, job.path) for job in sample.jobs]
        if sample.log.job is None:
            runs.insert(0, KeptRun(_within(spool, sample.log.path), sample.prompt, None))
        own = _within(spool, sample.own_run.path) if sample.own_run else None
        return KeptSample(tuple(runs), own)

    spool.keep_note(digest, _BLOCKS, [list(map(kept, samples)) for samples in blocks])


def keep_examinations(
    spool: Spool, digest: str, examined: Iterable[tuple[str, bytes, Iterable[tuple[Run, Path]]]]
) -> None:
    """Notes each examined flag: its commitment, its salt, and its runs in the order sent."""
    kept = {
        commitment: KeptExamination(salt, tuple(_kept_run(spool, *each) for each in runs))
        for commitment, salt, runs in examined
    }
    spool.keep_note(digest, _EXAMINATIONS, kept)


def kept_blocks(spool: Spool, digest: str) -> list[list[KeptSample]]:
    """What `keep_blocks` noted. Empty once it has expired."""
    return spool.note(digest, _BLOCKS, list[list[KeptSample]]) or []


def kept_examinations(spool: Spool, digest: str) -> dict[str, KeptExamination]:
    """What `keep_examinations` noted, by commitment. Empty once it has expired."""
    return spool.note(digest, _EXAMINATIONS, dict[str, KeptExamination]) or {}


def _kept_run(spool: Spool, run: Run, path: Path) -> KeptRun:
    return KeptRun(_within(spool, path), run.prompt, run.seed)


def _within(spool: Spool, path: Path) -> str:
    return path.relative_to(spool.folder).as_posix()
