"""What a repair keeps on disk, so that it can resume, and so that its processes agree."""

import hmac
import json
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec
import torch
from accelerate import PartialState
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from provider_client.repair.processes import leads
from sentinel_core.crypto import cipher
from sentinel_core.errors import DamagedFileError
from sentinel_core.files import write_atomically
from sentinel_core.progress import Progress, silently

T = TypeVar("T")
Tensors = dict[str, Tensor]


class Workspace:
    """A repair's working folder. Text in it is encrypted under `key`, as it may be a user's.

    Each `job` has a subfolder, so that other arguments never resume from these files.
    """

    def __init__(
        self, work: Path, key: bytes, job: str, processes: PartialState, progress: Progress
    ) -> None:
        name = hmac.new(key, job.encode(errors="backslashreplace"), "sha256").hexdigest()[:16]
        self._folder, self._key = work / name, key
        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.processes = processes
        self.progress: Progress = progress if leads() else silently

    def value(self, name: str, kind: type[T], compute: Callable[[], T]) -> T:
        """A value that the leading process computes once."""
        path, context = self._folder / f"{name}.sealed", name.encode()
        if leads() and not path.exists():
            # The standard library escapes lone surrogates, which a prompt may hold.
            text = json.dumps(msgspec.to_builtins(compute())).encode()
            write_atomically(path, cipher.encrypt(self._key, context, [text]), private=True)
        self.processes.wait_for_everyone()
        pieces = cipher.decrypt(self._key, context, [path.read_bytes()], _damaged(path))
        return msgspec.convert(json.loads(b"".join(pieces)), kind)

    def tensors(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """Tensors that the leading process computes once."""
        if leads() and not self.has(name):
            self.save(name, compute())
        self.processes.wait_for_everyone()
        return self.load(name)

    def rows(self, label: str, count: int, size: int, compute: Callable[[slice], Tensor]) -> Tensor:
        """`count` rows, computed `size` at a time by all processes in turn."""
        parts = [slice(start, min(count, start + size)) for start in range(0, count, size)]
        names = [f"{label} {part.start}-{part.stop}".replace(" ", "-") for part in parts]
        for index in range(self.processes.process_index, len(parts), self.processes.num_processes):
            self.progress(label, parts[index].start, count)
            if not self.has(names[index]):
                self.save(names[index], {"rows": compute(parts[index])})
        self.processes.wait_for_everyone()
        self.progress(label, count, count)
        return torch.cat([self.load(name)["rows"] for name in names])

    def has(self, name: str) -> bool:
        return self._path(name).exists()

    def save(self, name: str, tensors: Tensors) -> None:
        # Straight to a file: a real model's optimiser state is too large to serialise in memory.
        staged = self._path(name).with_suffix(".part")
        save_file({key: each.detach().cpu().contiguous() for key, each in tensors.items()}, staged)
        staged.replace(self._path(name))

    def load(self, name: str) -> Tensors:
        try:
            return load_file(self._path(name))
        except SafetensorError as error:
            raise _damaged(self._path(name)) from error

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.safetensors"


def _damaged(path: Path) -> DamagedFileError:
    return DamagedFileError(f"cannot read {path}; delete it and run the repair again")
