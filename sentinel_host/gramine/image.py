"""A built enclave: a folder with its root file system, Gramine's library OS and the manifest."""

import hashlib
import tomllib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from enclave.runtime.names import GramineRuntime
from sentinel_core.errors import InputError
from sentinel_core.files import read_text
from sentinel_host.gramine.lint import is_inspection, require_secure
from sentinel_host.gramine.signing import compute_mrenclave

NAME = "enclave"
MANIFEST = f"{NAME}.manifest"
SIGNATURE = f"{NAME}.sig"


def read_manifest(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a rendered manifest: {error}") from None


@dataclass(frozen=True)
class Image:
    folder: Path
    runtime: GramineRuntime
    manifest: dict[str, Any]

    @classmethod
    def load(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).exists():
            raise InputError(f"{folder} holds no build; run `sentinel enclave build` first")
        manifest = read_manifest(folder / MANIFEST)
        simulated = "gramine-direct" in str(manifest.get("loader"))
        runtime: GramineRuntime = "gramine-direct" if simulated else "gramine-sgx"
        require_secure(manifest, runtime)
        return cls(folder.resolve(), runtime, manifest)

    @property
    def simulated(self) -> bool:
        return self.runtime == "gramine-direct"

    @property
    def inspection(self) -> bool:
        return is_inspection(self.manifest)

    @property
    def signed(self) -> bool:
        return (self.folder / SIGNATURE).exists()

    @cached_property
    def measurement(self) -> str:
        if self.simulated:
            return str(self.manifest["loader"]["argv"][-1])
        return compute_mrenclave(self.folder / MANIFEST)

    def require_intact(self) -> None:
        """The measurement covers the manifest's hashes, not the files that now lie beside it."""
        try:
            files = [self.manifest["loader"]["entrypoint"], *self.manifest["sgx"]["trusted_files"]]
            hashes = {file["uri"].removeprefix("file:"): file["sha256"] for file in files}
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{self.folder / MANIFEST} lacks its files' hashes") from None
        for name, expected in hashes.items():
            with (self.folder / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                    raise InputError(f"{self.folder / name} has changed since the build")
