"""The enclave's root file system. Its bytes depend on no folder, clock or user."""

import re
import shutil
import sys
import zipfile
from collections.abc import Collection
from pathlib import Path

from sentinel_core.errors import InputError
from sentinel_host.gramine.contents import Contents, is_shared_object
from sentinel_host.gramine.tools import run
from sentinel_host.own_code import Files

_LDD_LINE = re.compile(r"^\t(?:(\S+) => )?(not found|/.*?)(?: \(0x\w+\))?$", re.MULTILINE)


def stage_root(root: Path, contents: Contents, patched_libc: Path) -> None:
    """Writes Python, these contents as bytecode, and the libraries that they link to."""
    interpreter = Path(sys.executable).resolve()
    binaries = [interpreter, *contents.standard_extensions.values()]
    binaries += filter(is_shared_object, contents.packages.values())
    _copy(system_libraries(binaries, patched_libc), root / "lib")

    python = root / "python"
    _copy({Path("python"): interpreter}, python / "bin")
    (python / "bin" / "python").chmod(0o755)
    _copy(contents.standard_extensions, python / "extensions")
    _copy(contents.packages, python / "packages")
    _copy(contents.standard_modules | contents.own_modules, python / "modules")
    _compile(python, "modules", keep_source=False)
    _compile(python, "packages", keep_source=contents.keeps_source)
    _replace_by_archive(python / "modules")


def system_libraries(binaries: Collection[Path], patched_libc: Path) -> Files:
    """What the binaries link to, by the name under which the loader will look for it."""
    bundled = {binary.name for binary in binaries}
    libraries: Files = {}
    for name, path in _LDD_LINE.findall(run("ldd", *binaries)):
        name = name or Path(path).name
        if name in bundled:
            continue
        if path == "not found":
            raise InputError(f"the enclave needs the library {name}, which is not installed")
        # Gramine's glibc calls the library OS directly; on SGX a raw system call is very slow.
        patched = patched_libc / name
        libraries[Path(name)] = patched if patched.exists() else Path(path)
    return libraries


def _copy(files: Files, folder: Path) -> None:
    for place, source in files.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, folder / place)


def _compile(python: Path, name: str, *, keep_source: bool) -> None:
    # Gramine reports no modification times, so only unchecked bytecode would count as fresh.
    # A new interpreter with a fixed hash seed writes the same bytes each time.
    run(
        *(sys.executable, "-S", "-P", "-m", "compileall", "-q", "-d", f"/python/{name}"),
        *(() if keep_source else ("-b",)),
        # A file in the syntax of a later Python, which only torch's own tests import.
        *("-x", "py312_intrinsics"),
        *("--invalidation-mode", "unchecked-hash", "."),
        folder=python / name,
        environment={"PYTHONHASHSEED": "0"},
    )
    for source in () if keep_source else (python / name).rglob("*.py"):
        source.unlink()


def _replace_by_archive(folder: Path) -> None:
    """A host can hide any one trusted file. In an archive, these modules come all or not at all."""
    with zipfile.ZipFile(folder.with_suffix(".zip"), "w") as archive:
        for path in sorted(folder.rglob("*.pyc")):
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())
            archive.writestr(entry, path.read_bytes())
    shutil.rmtree(folder)
