"""Which Python files the enclave needs.

They follow from import statements and declared requirements, never from what an import happens to
load: that would depend on whatever else is installed, and so would the measurement.
"""

import sys
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib import metadata
from pathlib import Path, PurePath

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sentinel_core.errors import InputError
from sentinel_host.own_code import SOURCE, Files, own_code

# The rest of the standard library stays, as libraries import from it late and from C.
_UNUSED_STANDARD_MODULES = (
    *("site-packages", "dist-packages", "lib-dynload", "config-*", "sitecustomize", "__phello__"),
    *("test", "_test*", "*_test", "_xx*", "xx*", "unittest", "doctest", "pdb", "pydoc*"),
    *("distutils", "ensurepip", "lib2to3", "venv", "multiprocessing", "_multiprocessing"),
    *("idlelib", "tkinter", "_tkinter", "turtle*", "curses", "_curses*", "readline"),
    *("dbm", "_dbm", "_gdbm", "sqlite3", "_sqlite3", "xml", "xmlrpc", "pyexpat", "_elementtree"),
    *("wsgiref", "nis", "crypt", "_crypt", "spwd", "ossaudiodev", "audioop", "_codecs_*"),
)
_UNUSED_PACKAGE_FOLDERS = {"..", "tests", "testing", "f2py", "distutils", "_examples"}
# torch and its kin import these whether or not they use them.
_FOR_TORCH_ONLY = {
    *("multiprocessing", "_multiprocessing", "unittest", "doctest", "pdb", "pydoc*"),
    *("sqlite3", "_sqlite3", "xml", "pyexpat", "_elementtree"),
}
_UNUSED_BY_TORCH = {"..", "tests", "test", "include", "share", "__pycache__"}
# What differs between two installs of one wheel.
_INSTALL_RECORDS = {"RECORD", "INSTALLER", "REQUESTED", "direct_url.json"}


@dataclass(frozen=True, kw_only=True)
class Contents:
    """The Python files of one enclave, and the versions of the distributions they come from."""

    own_modules: Files
    standard_modules: Files
    standard_extensions: Files
    packages: Files
    versions: dict[str, str]
    # torch and transformers read their own source files when they are imported.
    keeps_source: bool = False


def find_contents(*, inspection: bool = False, source: Path = SOURCE) -> Contents:
    """What the log enclave, or the inspection enclave, needs of this installation."""
    own = own_code(inspection=inspection, source=source)
    standard = {name for name in sys.stdlib_module_names if _is_kept(name, inspection)}
    distributions = _distributions_for(own.foreign_imports - standard, inspection)
    if any(name.startswith("nvidia-") for name in distributions):
        raise InputError(
            "this installation has torch's build for GPUs, which an enclave cannot use; "
            "build from one with the CPU build, as `scripts/install provider,gramine` makes"
        )
    library = Path(sysconfig.get_path("stdlib"))
    return Contents(
        own_modules=own.files,
        standard_modules=_standard_files(library, ".py", inspection),
        standard_extensions=_standard_files(library / "lib-dynload", ".so", inspection),
        packages={
            PurePath(file): Path(file.locate())
            for distribution in distributions.values()
            for file in _runtime_files(distribution, inspection)
        },
        versions={name: distributions[name].version for name in sorted(distributions)},
        keeps_source=inspection,
    )


def is_shared_object(path: PurePath) -> bool:
    """Whether a file is a native library, by its name."""
    return ".so" in path.suffixes


def _distributions_for(imported: set[str], inspection: bool) -> dict[str, metadata.Distribution]:
    project = metadata.distribution("backdoor-sentinel")
    try:
        installed = _with_requirements(_requirements(project, "provider" if inspection else ""))
    except metadata.PackageNotFoundError as error:
        extra = "provider,gramine" if inspection else "gramine"
        raise InputError(f'{error.name} is missing: pip install ".[{extra}]"') from None
    offered = {
        name: {file.parts[0].partition(".")[0] for file in _runtime_files(distribution, inspection)}
        for name, distribution in installed.items()
    }
    if missing := imported.difference(*offered.values()):
        raise InputError(
            f"the enclave imports {', '.join(sorted(missing))}, which is neither in the base "
            "install nor in the part of the standard library that an enclave gets"
        )
    return _with_requirements(name for name, modules in offered.items() if modules & imported)


def _with_requirements(names: Iterable[str]) -> dict[str, metadata.Distribution]:
    found = {}
    pending = list(names)
    while pending:
        name: str = canonicalize_name(pending.pop())
        if name not in found:
            found[name] = metadata.distribution(name)
            pending += _requirements(found[name])
    return found


def _requirements(distribution: metadata.Distribution, extra: str = "") -> list[str]:
    declared = map(Requirement, distribution.requires or ())
    return [
        each.name for each in declared if not each.marker or each.marker.evaluate({"extra": extra})
    ]


def _runtime_files(
    distribution: metadata.Distribution, inspection: bool
) -> list[metadata.PackagePath]:
    if distribution.files is None:
        raise InputError(f"{distribution.name} does not list its files; install it from a wheel")
    if inspection:
        return [
            file
            for file in distribution.files
            if _UNUSED_BY_TORCH.isdisjoint(file.parts) and file.name not in _INSTALL_RECORDS
        ]
    return [
        file
        for file in distribution.files
        if (file.suffix == ".py" or is_shared_object(file))
        and _UNUSED_PACKAGE_FOLDERS.isdisjoint(file.parts)
    ]


def _standard_files(folder: Path, suffix: str, inspection: bool) -> Files:
    used = [
        entry for entry in folder.glob("*") if _is_kept(entry.name.partition(".")[0], inspection)
    ]
    paths = [path for entry in used for path in (entry, *entry.rglob("*"))]
    return {path.relative_to(folder): path for path in paths if path.suffix == suffix}


def _is_kept(standard_module: str, inspection: bool) -> bool:
    unused = set(_UNUSED_STANDARD_MODULES) - (_FOR_TORCH_ONLY if inspection else set())
    return not any(fnmatch(standard_module, each) for each in unused)
