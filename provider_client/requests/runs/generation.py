"""Makes the logs of a request's own prompts, in one process or in many."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

from provider_client.requests.planning.assignment import Job
from provider_client.requests.runs.fresh import FreshRuns
from provider_client.requests.runs.sharding import ProcessGroup
from provider_client.spool.file import Entry
from provider_client.spool.store import Spool
from sentinel_core.errors import VerificationError
from sentinel_core.files import write_atomically
from sentinel_core.progress import Progress

_POSITION_BYTES = 8


def generate_trials(
    jobs: Sequence[Job],
    spool: Spool,
    source: FreshRuns,
    progress: Progress,
    group: ProcessGroup | None = None,
) -> None:
    """Makes the logs that the spool lacks. With a `group`, the others run `generate_shares`."""
    missing = [position for position, job in enumerate(jobs) if not job.path.exists()]
    if not missing:
        return
    # Before the others are put to work, since this also checks the enclave and the model.
    source.model(jobs[missing[0]].model.digest)
    done = len(jobs) - len(missing)
    own, *others = group.share_out(missing) if group else [missing]
    progress("Generating", done, len(jobs))
    # No share is longer than the leader's.
    for turn, (position, entry) in enumerate(_generate(jobs, own, source)):
        spool.write(jobs[position].path, entry)
        ranks = [rank for rank, share in enumerate(others, start=1) if turn < len(share)]
        for rank in ranks:
            assert group
            _keep(group.take_from(rank), others[rank - 1], jobs, spool)
        done += 1 + len(ranks)
        progress("Generating", done, len(jobs))


def generate_shares(
    jobs: Sequence[Job], spool: Spool, source: FreshRuns, group: ProcessGroup
) -> None:
    """Sends each log as its spool file: hosts need no shared disk, and nothing crosses in clear."""
    for share in group.shares():
        with TemporaryDirectory(prefix="sentinel-") as scratch:
            for position, entry in _generate(jobs, share, source):
                # The file is bound to its name and that of its folder.
                path = Path(scratch, *jobs[position].path.parts[-2:])
                spool.write(path, entry)
                group.hand_in(position.to_bytes(_POSITION_BYTES) + path.read_bytes())
                path.unlink()


def _generate(
    jobs: Sequence[Job], positions: Sequence[int], source: FreshRuns
) -> Iterator[tuple[int, Entry]]:
    for target, alike in groupby(positions, key=lambda position: jobs[position].target):
        part = list(alike)
        for index, entry in source.entries(target, [jobs[position].run for position in part]):
            yield part[index], entry


def _keep(message: bytes, share: Sequence[int], jobs: Sequence[Job], spool: Spool) -> None:
    position = int.from_bytes(message[:_POSITION_BYTES])
    if position in share:
        path = jobs[position].path
        write_atomically(path, [message[_POSITION_BYTES:]], private=True, durable=False)
        if spool.label(path):
            return
        path.unlink()
    raise VerificationError(
        "a log from another process of this launch was altered, or is for another request"
    )
