"""Joins a build and a state folder, neither of which the manifest names, for Gramine to start."""

import fcntl
import ipaddress
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from sentinel_core.errors import InputError
from sentinel_host.gramine.image import NAME, Image
from sentinel_host.gramine.tools import gramine_tool


@contextmanager
def launching(image: Image, state: Path, listen: str) -> Iterator[tuple[list[str], Path]]:
    """Gives the command, and the folder in which to run it."""
    command = [str(gramine_tool(image.runtime)), NAME]
    if not image.simulated and not image.signed:
        raise InputError(f"the build in {image.folder} is not signed; build it with --key")
    _require_ip_address(listen)
    for mount in ("sealed", "outbox"):
        (state / mount).mkdir(parents=True, exist_ok=True)
    with (state / "lock").open("w") as lock, TemporaryDirectory(prefix="sentinel-") as scratch:
        # Gramine's own locks do not reach a second instance, which could corrupt shared files.
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another enclave is using the state folder {state}") from None
        links = {entry.name: entry for entry in image.folder.iterdir()} | {"state": state.resolve()}
        for name, target in links.items():
            Path(scratch, name).symlink_to(target)
        yield command, Path(scratch)


def _require_ip_address(listen: str) -> None:
    try:
        ipaddress.ip_address(listen.rpartition(":")[0].strip("[]"))
    except ValueError:
        raise InputError(
            f"cannot listen on {listen}: Gramine resolves no names, so give IP:PORT"
        ) from None
