"""Finds what would let a host into the enclave. Gramine itself accepts all of it.

An option passes only if it is listed here, so that one which a later Gramine adds fails.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from enclave.runtime.names import GramineRuntime
from sentinel_core.errors import InputError
from sentinel_host.gramine import entry_module

Manifest = Mapping[str, Any]

_COMMAND = ["/python/bin/python", "-S", "-P", "-B", "-m"]
_REQUIRED = {
    "libos.entrypoint": _COMMAND[0],
    # The host can write to the outbox, so no search path may reach it.
    "loader.env.LD_LIBRARY_PATH": "/lib",
    "loader.env.PYTHONHOME": "/python",
    "loader.env.PYTHONPATH": "/python/modules.zip:/python/extensions:/python/packages",
    "sgx.remote_attestation": "dcap",
    "sys.disallow_subprocesses": True,
}
_SAFE_VALUES = {
    "loader.log_level": ("none", "error"),
    "loader.env.GRPC_VERBOSITY": ("NONE", "ERROR"),
    "loader.env.HF_HUB_OFFLINE": ("1",),
    "loader.env.HOME": ("/tmp",),
    "loader.env.USER": ("enclave",),
    "sgx.debug": (False,),
    "sgx.enable_stats": (False,),
    "sgx.file_check_policy": ("strict",),
    "fs.root.type": ("chroot",),
}
# Gramine keeps a tmpfs in the enclave's own memory.
_SCRATCH = {"type": "tmpfs", "path": "/tmp"}
_HARMLESS = re.compile(
    r"""loader\.entrypoint\.(uri|sha256) | fs\.root\.uri
    | loader\.env\.(PYTHONUTF8|MALLOC_(ARENA_MAX|MMAP_THRESHOLD_|TRIM_THRESHOLD_)|\w+_NUM_THREADS)
    | loader\.env\.SENTINEL_MEMORY_GIB
    | sys\.(stack\.size|brk\.max_size|fds\.limit|enable_sigterm_injection)
    | sgx\.(isvprodid|isvsvn|enclave_size|max_threads|edmm_enable|preheat_enclave|use_exinfo)
    | sgx\.(trusted_files|cpu_features\.\w+)
    # These two have checks of their own.
    | loader\.argv | fs\.mounts""",
    re.VERBOSE,
)
_DANGERS = {
    r"sgx\.debug": "lets the host read the enclave's memory",
    r"log_|enable_stats|profile": "tells the host what the enclave does",
    r"allowed_files|file_check_policy": "opens files that the host can read and change",
    r"insecure__keys|seal_key": "gives the sealing key away",
    r"passthrough|host_env|cmdline_argv|_src_file": "lets the host choose what Python runs",
    r"insecure__|experimental__|debug__|ioctl": "trusts the host where it can lie",
}


def require_secure(manifest: Manifest, runtime: GramineRuntime = "gramine-sgx") -> None:
    """Raises InputError, naming each option that is not known to be safe."""
    if faults := list(_faults(manifest, runtime)):
        raise InputError(f"the manifest is not fit for production: {'; '.join(faults)}")


def is_inspection(manifest: Manifest) -> bool:
    """Whether this is the inspection enclave's manifest."""
    return entry_module(inspection=True) in _items(dict(_flatten(manifest)).get("loader.argv"))


def _faults(manifest: Manifest, runtime: GramineRuntime) -> Iterator[str]:
    options = dict(_flatten(manifest))
    for name, value in _REQUIRED.items():
        if options.get(name) != value:
            yield f"{name} must be {str(value).lower()}"
    for name, value in options.items():
        if not (
            name in _REQUIRED or value in _SAFE_VALUES.get(name, ()) or _HARMLESS.fullmatch(name)
        ):
            dangers = (danger for sign, danger in _DANGERS.items() if re.search(sign, name))
            yield f"{name} {next(dangers, 'is not known to be safe')}"

    # One more flag, such as -i, would have Python run what the host writes to standard input.
    command, inspection = _items(options.get("loader.argv")), is_inspection(manifest)
    expected = [*_COMMAND, entry_module(inspection), runtime]
    if (command[:-1] if runtime == "gramine-direct" else command) != expected:
        yield f"loader.argv must be `{' '.join(expected)}`, not `{' '.join(map(str, command))}`"
    mounts = _items(options.get("fs.mounts"))
    yield from _mount_faults([each for each in mounts if not (inspection and each == _SCRATCH)])


def _mount_faults(mounts: list[Any]) -> Iterator[str]:
    expected = {"/state/sealed": "_sgx_mrenclave", "/state/outbox": "outbox"}
    for mount in mounts:
        fields = mount if isinstance(mount, dict) else {}
        path = str(fields.get("path"))
        key = expected.pop(path, None)
        if key is None:
            yield f"fs.mounts has {path}, which is not known to be safe"
        elif (fields.get("type"), fields.get("key_name")) != ("encrypted", key):
            yield f"fs.mounts must have {path} encrypted under the key {key}"
    yield from (f"fs.mounts lacks {path}" for path in expected)


def _items(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _flatten(table: Manifest, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        # A quoted key with a dot must not pass for the nested option of the same spelling.
        name = prefix + (f'"{key}"' if "." in key else key)
        if isinstance(value, dict):
            yield from _flatten(value, f"{name}.")
        else:
            yield name, value
