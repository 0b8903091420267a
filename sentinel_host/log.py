"""The operator's log, from an enclave's events: text, or one JSON object on each line."""

import json
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

import msgspec

from enclave.runtime.host_messages import Ended, Event, Logged
from sentinel_core.limits import LIMITS

_HOUR = 3600.0
_WORTH_A_WARNING = {
    "busy": "was turned away, because the queue, or its tenant's share of the queue, is full",
    "too_slow": "was cut off, as its client was too slow",
}


class EnclaveLog:
    """Writes the log. Lines that a stranger may cause are rationed, so none can fill the disk."""

    def __init__(self, write: Callable[[str], None], *, simulated: bool, structured: bool) -> None:
        self._write, self._simulated, self._structured = write, simulated, structured
        # Strangers must not use up the room for what a crash prints.
        self._rations = {"strangers": _Ration(), "unstructured output": _Ration()}

    def from_host(self, level: str, message: str) -> None:
        """Logs what the host process has to say."""
        if self._structured:
            self._emit(level, message, source="host")
        else:
            self._write(message if level == "info" else f"{level}: {message}")

    def from_enclave(self, event: Event) -> None:
        """Logs one of the enclave's events, if it is worth a line."""
        if isinstance(event, Logged):
            if event.tenant or self._has_room("strangers"):
                self._emit(event.level, event.message, tenant=event.tenant)
        elif isinstance(event, Ended):
            fields = msgspec.structs.asdict(event)
            if trouble := _WORTH_A_WARNING.get(event.ending):
                if event.tenant or self._has_room("strangers"):
                    self._emit("warning", f"a stream {trouble}", **fields)
            elif event.tenant and self._structured:
                self._emit("info", "a stream ended", **fields)

    def from_runtime(self, line: str) -> None:
        """Logs what Gramine, gRPC or Python printed."""
        if self._has_room("unstructured output"):
            self._emit("warning", line[: LIMITS.log_line_characters], source="runtime")

    def _has_room(self, kind: str) -> bool:
        used = self._rations[kind].use()
        if used == LIMITS.stranger_lines_per_hour + 1:
            self.from_host(
                "warning", f"too many lines come from {kind}; they are left out for up to an hour"
            )
        return used <= LIMITS.stranger_lines_per_hour

    def _emit(self, level: str, message: str, source: str = "enclave", **fields: object) -> None:
        if self._structured:
            now = datetime.now(UTC).isoformat(timespec="milliseconds")
            head = {"time": now, "level": level, "source": source, "simulated": self._simulated}
            self._write(json.dumps(head | {"message": message} | fields))
        else:
            mark = "simulated enclave" if self._simulated else "enclave"
            self._write(f"{mark}: {level}: {message}")


class _Ration:
    def __init__(self) -> None:
        self._since, self._used = -math.inf, 0

    def use(self) -> int:
        if time.monotonic() - self._since > _HOUR:
            self._since, self._used = time.monotonic(), 0
        self._used += 1
        return self._used
