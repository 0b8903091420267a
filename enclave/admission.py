"""Who gets one of the server's few places, and how long the server waits for a client."""

import math
import threading
import time
from collections.abc import Callable

from sentinel_core.limits import Limits


class BusyError(Exception):
    """The enclave serves as many streams as it can, and its queue is full."""


class Client:
    """The clock runs only while the server waits for the client, never while the enclave works.

    A stranger has a fixed time to authenticate. After that each byte earns time, up to
    `idle_seconds`, so that neither silence nor a trickle holds a place.
    """

    def __init__(self, limits: Limits, disconnect: Callable[[], object]) -> None:
        self._limits = limits
        self._disconnect = disconnect
        self._patience = limits.handshake_seconds
        self._deadline = math.inf
        self.authenticated = False
        self.too_slow = False
        self.gone = False
        self.bytes = 0

    def authenticate(self) -> None:
        self.authenticated, self._patience = True, self._limits.idle_seconds

    def start_waiting(self, reply_bytes: int = 0) -> None:
        self._deadline = time.monotonic() + self._patience + self._earned(reply_bytes)

    def stop_waiting(self, received_bytes: int = 0) -> None:
        left, self._deadline = self.seconds_left, math.inf
        most = self._limits.idle_seconds if self.authenticated else math.inf
        self._patience = min(left + self._earned(received_bytes), most)
        self.bytes += received_bytes

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def cut_off(self) -> None:
        self.too_slow = True
        self._disconnect()

    def _earned(self, size: int) -> float:
        return size / self._limits.slowest_bytes_per_second if self.authenticated else 0


class StreamQueue:
    """A few places with a queue before them, in order of arrival."""

    def __init__(self, limits: Limits) -> None:
        self._places, self._queue = limits.streams, limits.waiting_streams
        self._clients: list[Client] = []
        self._changed = threading.Condition()

    def enter(self, client: Client) -> None:
        """Returns once the client has a place, or is gone."""
        with self._changed:
            if len(self._clients) >= self._places + self._queue:
                raise BusyError
            self._clients.append(client)
            self._changed.wait_for(lambda: client.gone or client in self.inside)

    def leave(self, client: Client) -> None:
        with self._changed:
            if client in self._clients:
                self._clients.remove(client)
            self._changed.notify_all()

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    @property
    def inside(self) -> list[Client]:
        return self._clients[: self._places]

    @property
    def waiting(self) -> int:
        return len(self._clients[self._places :])


class StreamQueues:
    """Strangers, exchanges and collections each have their own places, so none starves another."""

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self.strangers, self.exchanges, self.collections = (
            StreamQueue(limits),
            StreamQueue(limits),
            StreamQueue(limits),
        )
        self.all = (self.strangers, self.exchanges, self.collections)

    def cut_off_slow_clients(self) -> None:
        late = [each for room in self.all for each in room.inside if each.seconds_left < 0]
        spare = self._limits.handshake_seconds - self._limits.crowded_handshake_seconds
        in_the_way = [each for each in self.strangers.inside if each.seconds_left < spare]
        for client in late + in_the_way[: self.strangers.waiting]:
            client.cut_off()
