"""Makes the logs of a request's prompts that the spool still lacks, in one process or many."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from provider_client.requests.selection import LogSelection
from provider_client.requests.sharding import ProcessGroup
from provider_client.spool.store import Entry, Spool
from sentinel_core.errors import VerificationError
from sentinel_core.files import write_atomically
from sentinel_core.progress import Progress

if TYPE_CHECKING:
    from provider_client.diffusion.model import Model

_POSITION_BYTES = 8


def generate_trials(
    selection: LogSelection,
    spool: Spool,
    load_model: Callable[[], "Model"],
    batch_size: int | None,
    progress: Progress,
    group: ProcessGroup | None = None,
) -> None:
    """With a `group`, this is its leader, and the others run `generate_shares`."""
    missing, total = selection.missing_trials(), len(selection.request.trials)
    if not missing:
        return
    model, done = load_model(), total - len(missing)
    own, *others = group.share_out(missing) if group else [missing]
    progress("Generating", done, total)
    # No share is longer than the leader's.
    for turn, (position, entry) in enumerate(_generate(selection, model, own, batch_size)):
        spool.write(selection.trial_path(position), entry)
        ranks = [rank for rank, share in enumerate(others, start=1) if turn < len(share)]
        for rank in ranks:
            assert group
            _keep(group.take_from(rank), others[rank - 1], selection, spool)
        done += 1 + len(ranks)
        progress("Generating", done, total)


def generate_shares(
    selection: LogSelection,
    spool: Spool,
    load_model: Callable[[], "Model"],
    batch_size: int | None,
    group: ProcessGroup,
) -> None:
    """Sends each log as its spool file: hosts need no shared disk, and nothing crosses in clear."""
    for share in group.shares():
        with TemporaryDirectory(prefix="sentinel-") as scratch:
            for position, entry in _generate(selection, load_model(), share, batch_size):
                # The file is bound to its name and that of its folder.
                path = Path(scratch, *selection.trial_path(position).parts[-2:])
                spool.write(path, entry)
                group.hand_in(position.to_bytes(_POSITION_BYTES) + path.read_bytes())
                path.unlink()


def _generate(
    selection: LogSelection, model: "Model", positions: Sequence[int], batch_size: int | None
) -> Iterator[tuple[int, Entry]]:
    request = selection.request
    trials = [request.trials[position] for position in positions]
    profile, calls = request.targets[0].profile, selection.extents[0].calls
    for index, entry in model.generate(profile, trials, calls, batch_size):
        yield positions[index], entry


def _keep(message: bytes, share: Sequence[int], selection: LogSelection, spool: Spool) -> None:
    position = int.from_bytes(message[:_POSITION_BYTES])
    if position in share:
        path = selection.trial_path(position)
        write_atomically(path, [message[_POSITION_BYTES:]], private=True, durable=False)
        if spool.label(path):
            return
        path.unlink()
    raise VerificationError(
        "a log from another process of this launch was altered, or is for another request"
    )
