"""A provider and an auditor who use only the `sentinel` command, and their simulated enclave."""

import io
import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from typing import Any

from sentinel_cli.main import main
from sentinel_cli.output import INCOMPLETE, SUSPECT


def sentinel(*arguments: object) -> dict[str, Any]:
    """What a command prints with --json. It runs in this process, which has imported torch."""
    printed = io.TextIOWrapper(io.BytesIO(), "utf-8")
    try:
        with redirect_stdout(printed):
            main([*map(str, arguments), "--json"])
    except SystemExit as ended:
        printed.seek(0)
        if ended.code not in (None, 0, SUSPECT, INCOMPLETE):
            raise RuntimeError(f"sentinel {arguments[:3]} failed: {printed.read()}") from None
    fields: dict[str, Any] = json.load(printed)
    return fields


class Parties:
    """Two homes in a folder, with their keys."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.provider, self.auditor = folder, folder / "provider", folder / "auditor"
        self._cards = [home / f"{home.name}.card" for home in (self.provider, self.auditor)]
        for home in (each.parent for each in self._cards if not each.exists()):
            sentinel("keygen", home.name, "--name", f"Benchmark {home.name}", "--home", home)

    @contextmanager
    def enclave(self, *options: str) -> Iterator[tuple[str, int]]:
        """Serves one in a process of its own. Gives its address and that process's id."""
        command = [sys.executable, "-m", "sentinel_cli", "enclave", "serve", *map(str, self._cards)]
        command += [*options, "--listen", "127.0.0.1:0", "--json"]
        with (
            (self.folder / "enclaves.log").open("a") as log,
            subprocess.Popen(command, cwd=self.folder, stdout=subprocess.PIPE, stderr=log) as host,
        ):
            try:
                assert host.stdout
                yield json.loads(host.stdout.readline())["address"], host.pid
            finally:
                host.terminate()

    def trust(self, *options: object, consent: tuple[str, ...] = ()) -> None:
        """Writes both policies. `consent` holds the options that only a provider has."""
        provider, auditor = self._cards
        for card, home, own in ((auditor, self.provider, consent), (provider, self.auditor, ())):
            sentinel(
                "policy", "init", card, "--simulated", *options, *own, "--overwrite", "--home", home
            )

    def as_provider(self, *arguments: object) -> dict[str, Any]:
        return sentinel("provider", *arguments, "--home", self.provider)

    def as_auditor(self, *arguments: object) -> dict[str, Any]:
        return sentinel("auditor", *arguments, "--home", self.auditor)

    def request(self, kind: str, *options: object) -> Path:
        """The file of the auditor's request about the provider's offer."""
        offer = self.provider / "offer.json"
        return Path(self.as_auditor("request", kind, offer, *options)["request"])
