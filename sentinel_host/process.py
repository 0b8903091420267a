"""Starts the enclave in a process of its own, on any runtime, and stops it.

1. Claims the state folder for this runtime.
2. Starts the process, and sends it the host's settings.
3. On SGX, answers its quote with collateral, and renews that every hour.
4. Passes its events to the log and the metrics.
5. At the end, gives running streams their grace, and then kills it.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Self, cast

from enclave.runtime.host_messages import (
    Admit,
    Event,
    Failed,
    HostCollateral,
    HostSettings,
    Quoted,
    Started,
    Stop,
)
from enclave.runtime.names import RuntimeName
from sentinel_core.documents.identity import Card
from sentinel_core.encoding import Record, decode, encode
from sentinel_core.errors import InputError, SentinelError
from sentinel_core.files import read_text, write_atomically
from sentinel_host.gramine import INSPECTION_TIME_LIMIT_HOURS, entry_module
from sentinel_host.gramine.collateral import CollateralSource, current_collateral, describe_platform
from sentinel_host.gramine.image import Image
from sentinel_host.gramine.launch import launching
from sentinel_host.gramine.signing import throwaway_key
from sentinel_host.log import EnclaveLog

REFRESH_SECONDS = 3600.0
_EXIT_SECONDS = 5
_AS_IN_THE_MANIFEST = {
    # Threads and memory would otherwise grow with the cores.
    "MALLOC_ARENA_MAX": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "RAYON_NUM_THREADS": "8",
    # Frames of about a MiB are then reused, not mapped and faulted in anew.
    "MALLOC_MMAP_THRESHOLD_": "4194304",
    "MALLOC_TRIM_THRESHOLD_": "16777216",
}
_Reply = Quoted | Started | Failed


def prepare_image(
    runtime: RuntimeName,
    folder: Path,
    version: int = 1,
    *,
    inspection: bool = False,
    log: Callable[[str], None] = lambda _: None,
) -> Image | None:
    """A build that is ready to start. The native runtime needs none."""
    if runtime == "native":
        return None
    from sentinel_host.gramine.build import build_image

    with TemporaryDirectory() as scratch:
        key = throwaway_key(Path(scratch)) if runtime == "gramine-sgx" else None
        return build_image(
            folder, runtime, version=version, inspection=inspection, key=key, log=log
        )


class EnclaveProcess:
    """A running enclave: native, or under Gramine with an `image`.

    `log` gets the log's lines, in JSON if `structured`. The time limit is for one inspection.
    """

    def __init__(
        self,
        *,
        state: Path,
        listen: str,
        admitted: Sequence[Card],
        log: Callable[[str], None],
        image: Image | None = None,
        collateral: CollateralSource | None = None,
        inspection: bool = False,
        structured: bool = False,
        observe: Callable[[Event], None] = lambda _: None,
        grace_seconds: float = 0,
        time_limit_hours: float = INSPECTION_TIME_LIMIT_HOURS,
    ) -> None:
        runtime: RuntimeName = image.runtime if image else "native"
        if runtime == "gramine-sgx" and not collateral:
            raise InputError("an SGX enclave needs collateral: give --pccs or --collateral")
        if runtime != "gramine-sgx" and collateral:
            raise InputError(f"collateral is for gramine-sgx; the runtime {runtime} is simulated")
        if image and image.inspection != inspection:
            how = "with" if image.inspection else "without"
            raise InputError(
                f"{image.folder} was built {how} --inspection, so serve it {how} that option"
            )
        _claim_state(state, runtime)
        self._state, self._collateral = state, collateral
        self._log = EnclaveLog(log, simulated=runtime != "gramine-sgx", structured=structured)
        self._observe, self._grace_seconds = observe, grace_seconds
        self._stopping, self._sending = threading.Event(), threading.Lock()
        settings = HostSettings(
            listen=listen,
            state=str(state.resolve()),
            admitted=tuple(card.key for card in admitted),
            time_limit_seconds=3600 * time_limit_hours if inspection else None,
        )
        with ExitStack() as resources:
            command, folder = [sys.executable, "-P", "-m", entry_module(inspection)], None
            if image:
                command, folder = resources.enter_context(launching(image, state, listen))
            self._process = subprocess.Popen(
                command,
                cwd=folder,
                env=os.environ | _AS_IN_THE_MANIFEST,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                # Out of reach of Ctrl-C, which would end it in the middle of an audit.
                process_group=0,
            )
            self._input = cast(IO[str], self._process.stdin)
            self._output = cast(IO[str], self._process.stdout)
            try:
                self._send(settings)
                self.started = self._await_start()
            except BaseException:
                self._stopping.set()
                self._process.kill()
                self._process.communicate()
                raise
            self._resources = resources.pop_all()
        self._relay = threading.Thread(target=self._next_reply, daemon=True)
        self._relay.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        with self._resources:
            self.begin_stop()
            # A second Ctrl-C ends the wait.
            with suppress(subprocess.TimeoutExpired, KeyboardInterrupt):
                self._process.wait(self._grace_seconds + _EXIT_SECONDS)
            self._process.kill()
            self._process.wait()
            with suppress(BrokenPipeError):
                self._input.close()
            self._relay.join()
            self._output.close()

    @property
    def pid(self) -> int:
        """The id of the enclave's process."""
        return self._process.pid

    def admit(self, cards: Sequence[Card]) -> None:
        """Has it serve the owners of these cards from now on, and no others."""
        self._send(Admit(keys=tuple(card.key for card in cards)))

    def warn(self, message: str) -> None:
        """Adds a warning of the host's to the enclave's log."""
        self._log.from_host("warning", message)

    def begin_stop(self) -> None:
        """Has it take no new stream, and end once the running ones have or their grace is over."""
        self._stopping.set()
        self._send(Stop(grace_seconds=self._grace_seconds))

    def wait(self) -> int:
        """Waits for the process to end, and gives its exit status."""
        return self._process.wait()

    def _send(self, message: Record) -> None:
        # If the enclave has ended, its output and its status say why.
        with self._sending, suppress(BrokenPipeError):
            self._input.write(encode(message).decode() + "\n")
            self._input.flush()

    def _await_start(self) -> Started:
        while reply := self._next_reply():
            if isinstance(reply, Failed):
                raise InputError(f"the enclave cannot start: {reply.reason}")
            if isinstance(reply, Started):
                return reply
            if self._collateral:
                self._supply_collateral(self._collateral, reply.quote)
        raise SentinelError(f"the enclave ended at once, with status {self._process.wait()}")

    def _supply_collateral(self, source: CollateralSource, quote: bytes) -> None:
        # A host without a PCCS has its collateral fetched elsewhere, for this file.
        write_atomically(self._state / "quote", [quote])
        collateral, verified = current_collateral(source, quote)
        self._send(HostCollateral(collateral=collateral))
        self._log.from_host("info", describe_platform(verified))
        threading.Thread(target=self._refresh, args=(source, quote), daemon=True).start()

    def _refresh(self, source: CollateralSource, quote: bytes) -> None:
        while not self._stopping.wait(REFRESH_SECONDS):
            try:
                collateral, _ = current_collateral(source, quote)
            except SentinelError as error:
                self._log.from_host("warning", f"the collateral was not refreshed: {error}")
                continue
            # The enclave may have been stopped, and its input closed, during the download.
            with suppress(ValueError):
                self._send(HostCollateral(collateral=collateral))

    def _next_reply(self) -> _Reply | None:
        """Passes on all that comes before it. After `Started` there are only events."""
        for line in self._output:
            try:
                message = decode(line, cast(type[_Reply | Event], _Reply | Event), "a line")
            except InputError:
                self._log.from_runtime(line.rstrip())
                continue
            if isinstance(message, _Reply):
                return message
            self._log.from_enclave(message)
            self._observe(message)
        return None


def _claim_state(state: Path, runtime: RuntimeName) -> None:
    """To another runtime, waiting reports would look damaged or be of the wrong kind."""
    marker = state / "runtime"
    if not marker.exists():
        write_atomically(marker, [runtime.encode()])
    elif (owner := read_text(marker).strip()) != runtime:
        raise InputError(f"{state} holds the state of the runtime {owner}; name another folder")
