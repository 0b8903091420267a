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
    """A rendered manifest's options."""
    try:
        return tomllib.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not a rendered manifest: {error}") from None


@dataclass(frozen=True)
class Image:
    """A build on disk, whose manifest has passed the lint."""

    folder: Path
    runtime: GramineRuntime
    manifest: dict[str, Any]

    @classmethod
    def load(cls, folder: Path) -> Self:
        """The build in this folder."""
        if not (folder / MANIFEST).exists():
            raise InputError(f"{folder} holds no build; run `sentinel enclave build` first")
        manifest = read_manifest(folder / MANIFEST)
        simulated = "gramine-direct" in str(manifest.get("loader"))
        runtime: GramineRuntime = "gramine-direct" if simulated else "gramine-sgx"
        require_secure(manifest, runtime)
        return cls(folder.resolve(), runtime, manifest)

    @property
    def simulated(self) -> bool:
        """Whether it runs without SGX, and so protects nothing."""
        return self.runtime == "gramine-direct"

    @property
    def inspection(self) -> bool:
        """Whether it is the inspection enclave."""
        return is_inspection(self.manifest)

    @property
    def signed(self) -> bool:
        """Whether it has the signature that SGX needs to start it."""
        return (self.folder / SIGNATURE).exists()

    @cached_property
    def measurement(self) -> str:
        """MRENCLAVE, or what stands for it in a simulation."""
        if self.simulated:
            return str(self.manifest["loader"]["argv"][-1])
        return compute_mrenclave(self.folder / MANIFEST)

    @property
    def policy_lines(self) -> list[str]:
        """The lines with which a policy pins this build."""
        table = "[simulated]" if self.simulated else "[sgx]"
        key = "inspection_measurements" if self.inspection else "measurements"
        return [table, f'{key} = ["{self.measurement}"]']

    def require_intact(self) -> None:
        """Checks the files against the manifest. The measurement covers only their hashes."""
        try:
            files = [self.manifest["loader"]["entrypoint"], *self.manifest["sgx"]["trusted_files"]]
            hashes = {file["uri"].removeprefix("file:"): file["sha256"] for file in files}
        except (KeyError, TypeError, AttributeError):
            raise InputError(f"{self.folder / MANIFEST} lacks its files' hashes") from None
        for name, expected in hashes.items():
            with (self.folder / name).open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                    raise InputError(f"{self.folder / name} has changed since the build")
