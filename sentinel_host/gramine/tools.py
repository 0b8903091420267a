"""The programs that a build calls, Gramine's among them."""

import shutil
import subprocess
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from sentinel_core.errors import InputError, SentinelError

_WHERE_IS_GRAMINE = """
[found]
libos = "{{ gramine.libos }}"
libc = "{{ gramine.runtimedir() }}"
"""


@dataclass(frozen=True)
class Installation:
    """The Gramine on PATH. `libc` holds its patched glibc, which a build from source may lack."""

    version: str
    libos: Path
    libc: Path

    @classmethod
    def find(cls) -> Self:
        """Asks Gramine's own tools where its parts are."""
        manifest = run(gramine_tool("gramine-manifest"), "--no-check", "-c", _WHERE_IS_GRAMINE)
        found = tomllib.loads(manifest)["found"]
        version = run(gramine_tool("gramine-direct"), "--version").strip()
        return cls(version, Path(found["libos"]), Path(found["libc"]))


def gramine_tool(name: str) -> Path:
    """The path of one of Gramine's commands."""
    path = shutil.which(name)
    if path is None:
        raise InputError(
            f"{name} is not on PATH. Install Gramine 1.9, the package `gramine`, as described at "
            "https://gramine.readthedocs.io/en/stable/installation.html; or use the runtime native"
        )
    return Path(path).absolute()


def run(
    *command: str | Path, folder: Path | None = None, environment: Mapping[str, str] | None = None
) -> str:
    """A command's output. Raises SentinelError, with its last lines, if it fails."""
    ended = subprocess.run(
        command,
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    if ended.returncode:
        last_lines = (ended.stderr or ended.stdout).strip().splitlines()[-3:]
        raise SentinelError(f"{Path(command[0]).name} failed: {' '.join(last_lines)}")
    return ended.stdout
