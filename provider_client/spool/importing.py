"""Turns a trajectory file into spool entries."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from blake3 import blake3

from provider_client.spool.store import Entry, Label
from sentinel_core.client.prompt_list import ListedPrompt
from sentinel_core.client.trajectory_file import TrajectoryFile
from sentinel_core.documents.request import Trial
from sentinel_core.encoding import encode
from sentinel_core.errors import InputError


def weights_digest(path: Path) -> str:
    """The model digest of weights that diffusers does not load: a file, or a folder's files."""
    if path.is_file():
        return file_digest(path)
    files = {
        name.as_posix(): file_digest(path / name)
        for name in (each.relative_to(path) for each in path.rglob("*") if each.is_file())
        if not any(part.startswith(".") for part in name.parts)
    }
    if not files:
        raise InputError(f"there are no weights at {path}")
    return blake3(encode(files)).hexdigest()


def entries_of(
    file: TrajectoryFile, model_digest: str, prompts: Sequence[ListedPrompt | Trial] | None
) -> Iterator[Entry]:
    """Checks the whole file first, so that a bad one leaves the spool as it was."""
    if prompts is not None and len(prompts) != len(file):
        raise InputError(f"{file.path} holds {len(file)} logs, for {len(prompts)} prompts")
    deque(file.logs(), maxlen=0)
    labels = (
        [Label(model_digest, file.profile, b"", None)] * len(file)
        if prompts is None
        else [Label(model_digest, file.profile, p.prompt_bytes(), p.seed) for p in prompts]
    )
    return map(Entry, labels, file.logs())


def file_digest(path: Path) -> str:
    return blake3(max_threads=blake3.AUTO).update_mmap(path).hexdigest()
