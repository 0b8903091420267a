"""The project's own files in each enclave: the code that both parties trust, and should read."""

import ast
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath

import enclave
from sentinel_host.gramine import entry_module

SOURCE = Path(enclave.__path__[0]).parent
_OWN_PACKAGES = ("enclave", "inspection_enclave", "sentinel_core", "sentinel_diffusion")

# From the place in the enclave, relative to an entry of its module path, to the file here.
Files = dict[PurePath, Path]


@dataclass(frozen=True)
class OwnCode:
    """The modules that an enclave's import statements reach, and the other names they import."""

    files: Files
    foreign_imports: set[str]

    def lines(self) -> dict[str, int]:
        """Each file's count of lines, in the order of their names."""
        return {
            place.as_posix(): len(file.read_bytes().splitlines())
            for place, file in sorted(self.files.items())
        }


def own_code(*, inspection: bool, source: Path = SOURCE) -> OwnCode:
    """Follows import statements, late ones too, from the enclave's entry module."""
    files: Files = {}
    foreign, pending = set(), [f"{entry_module(inspection)}.__main__"]
    while pending:
        name = pending.pop()
        top, *_ = parts = name.split(".")
        if top not in _OWN_PACKAGES:
            foreign.add(top)
        else:
            for place in (PurePath(*parts, "__init__.py"), PurePath(*parts).with_suffix(".py")):
                if place not in files and (source / place).is_file():
                    files[place] = source / place
                    pending += [".".join(parts[:-1]) or top, *_imports_of(source, place)]
    return OwnCode(files, foreign)


def _imports_of(source: Path, place: PurePath) -> Iterator[str]:
    for node in ast.walk(ast.parse((source / place).read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            anchor = place.parts[: -node.level] if node.level else ()
            module = ".".join(filter(None, [*anchor, node.module]))
            yield module
            yield from (f"{module}.{alias.name}" for alias in node.names)
