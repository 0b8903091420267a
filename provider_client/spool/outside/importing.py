"""Turns a trajectory file into spool entries."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path

from blake3 import blake3

from provider_client.spool.store import Entry, Label
from sentinel_core.client.inputs.prompt_list import ListedPrompt
from sentinel_core.client.inputs.trajectory_file import TrajectoryFile
from sentinel_core.documents.request import Trial
from sentinel_core.encoding import encode
from sentinel_core.errors import InputError


def weights_digest(path: Path) -> str:
    """The model digest of weights that diffusers does not load: a file, or a folder's files."""
    if path.is_file():
        return file_digest(path)
    found = _files_in(path, ()) if path.is_dir() else ()
    files = {each.relative_to(path).as_posix(): file_digest(each) for each in found}
    if not files:
        raise InputError(f"there are no weights at {path}")
    return blake3(encode(files)).hexdigest()


def _files_in(folder: Path, above: tuple[Path, ...]) -> Iterator[Path]:
    """Follows links, which `rglob` does not do for folders. Hidden files are left out."""
    if (real := folder.resolve()) in above:
        raise InputError(f"{folder} is a link to a folder that holds it")
    for path in folder.iterdir():
        if path.name.startswith("."):
            continue
        if path.is_dir():
            yield from _files_in(path, (*above, real))
        elif path.is_file():
            yield path
        elif path.is_symlink():
            raise InputError(f"{path} is a link to something that is not there")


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
