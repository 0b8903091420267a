"""From this installation of the project to an enclave that Gramine can start.

1. Finds the files that the enclave needs, and stages them as its root file system.
2. Fills in the manifest, with each file's hash.
3. Refuses a manifest with an insecure option.
4. Signs it, if there is a key.
5. Notes the versions that a rebuild must match.
"""

import platform
import shutil
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

from enclave.runtime.names import GramineRuntime
from sentinel_core.encoding import sha256
from sentinel_core.errors import InputError
from sentinel_host.gramine import DEFAULT_MEMORY_GIB, INSPECTION_MEMORY_GIB
from sentinel_host.gramine.image import MANIFEST, Image, read_manifest
from sentinel_host.gramine.lint import require_secure
from sentinel_host.gramine.signing import sign_manifest
from sentinel_host.gramine.tools import Installation, gramine_tool, run

try:
    from sentinel_host.gramine.contents import Contents, find_contents
    from sentinel_host.gramine.root import stage_root
    from sentinel_host.gramine.template import BuildSettings, render_manifest
except ModuleNotFoundError as error:
    raise InputError(
        f"building an enclave needs {error.name}: pip install 'backdoor-sentinel[gramine]'"
    ) from None


def build_image(
    out: Path,
    runtime: GramineRuntime,
    *,
    version: int,
    inspection: bool = False,
    memory_gib: int | None = None,
    key: Path | None,
    log: Callable[[str], None],
) -> Image:
    """Builds an enclave into the new folder `out`."""
    if memory_gib is None:
        memory_gib = INSPECTION_MEMORY_GIB if inspection else DEFAULT_MEMORY_GIB
    settings = BuildSettings(
        runtime=runtime, inspection=inspection, version=version, memory_gib=memory_gib
    )
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} is not an empty folder; remove it, or name another with --out")
    if key and runtime != "gramine-sgx":
        raise InputError("only a build for gramine-sgx is signed; leave out the key")
    if key and not key.is_file():
        raise InputError(f"there is no key {key}; `gramine-sgx-gen-private-key {key}` makes one")
    gramine = Installation.find()
    if runtime == "gramine-sgx" and not gramine.libc.is_dir():
        log("warning: this Gramine lacks its patched glibc, so system calls on SGX will be slow")

    out = out.resolve()
    out.parent.mkdir(parents=True, exist_ok=True)
    # A build that fails leaves nothing which could be mistaken for an enclave.
    with TemporaryDirectory(dir=out.parent, prefix=".building-") as scratch:
        folder = Path(scratch, "build")
        log(f"Building the enclave for {runtime}")
        contents = find_contents(inspection=inspection)
        stage_root(folder / "rootfs", contents, gramine.libc)
        shutil.copyfile(gramine.libos, folder / "libsysdb.so")
        _write_manifest(folder, settings)
        require_secure(read_manifest(folder / MANIFEST), runtime)
        if key:
            sign_manifest(folder / MANIFEST, key, folder)
        (folder / "versions.txt").write_text(_recipe(settings, gramine, contents))
        folder.replace(out)
    return Image.load(out)


def _write_manifest(folder: Path, settings: BuildSettings) -> None:
    def with_file_hashes(manifest: str) -> str:
        return run(gramine_tool("gramine-manifest"), "-c", manifest, folder=folder)

    manifest = with_file_hashes(render_manifest(settings))
    if settings.runtime == "gramine-direct":
        manifest = with_file_hashes(render_manifest(settings, sha256(manifest.encode())))
    (folder / MANIFEST).write_text(manifest)


def _recipe(settings: BuildSettings, gramine: Installation, contents: Contents) -> str:
    """What a rebuild must match, as a file for `pip install --constraint`."""
    which = " --inspection" if settings.inspection else ""
    lines = [
        f"# sentinel enclave build --runtime {settings.runtime} --version {settings.version} "
        f"--memory-gib {settings.memory_gib}{which}",
        f"# {gramine.version}",
        f"# Python {platform.python_version()} on {' '.join(platform.libc_ver())}",
        *(f"{name}=={version}" for name, version in contents.versions.items()),
    ]
    return "\n".join(lines) + "\n"
