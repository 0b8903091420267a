"""Who gets one of the server's few places, and for how long.

A client is a *stranger* until it has proved an admitted key, and from then on that key's *tenant*.
"""

import math
import threading
import time
from collections.abc import Callable
from contextvars import ContextVar

from sentinel_core.errors import InputError, TransportError
from sentinel_core.limits import Limits

_HOUR = 3600


class BusyError(Exception):
    """The queue is full, or this tenant has used up its share of it."""


class TimeLimitError(InputError):
    """A request needs more of the enclave's time than its operator allows."""


class Client:
    """The other end of one stream, and how long the server will still wait for it.

    A stranger has a fixed time to authenticate. After that each byte earns time, up to
    `idle_seconds`, so that neither silence nor a trickle holds a place. This clock runs only while
    the server waits for the client. A time limit, if there is one, counts the enclave's work too.
    """

    def __init__(self, limits: Limits, disconnect: Callable[[], object]) -> None:
        self._limits = limits
        self._disconnect = disconnect
        self._patience = limits.handshake_seconds
        self._deadline = self._time_limit = self._turn_ends = math.inf
        self.tenant: str | None = None
        self.authenticated = False
        self.too_slow = False
        self.gone = False
        self.bytes = 0

    def identify(self, key: str) -> None:
        """Records whose stream this is."""
        self.tenant = key

    def authenticate(self) -> None:
        """Gives it a tenant's patience."""
        self.authenticated, self._patience = True, self._limits.idle_seconds

    def begin_turn(self, time_limit: float) -> None:
        """Starts the time limit, in seconds. Time in the queue does not count."""
        self._time_limit, self._turn_ends = time_limit, time.monotonic() + time_limit

    def require_turn(self) -> None:
        """Raises if the client has left, or its time limit has passed."""
        if self.gone:
            raise TransportError("the connection broke")
        if time.monotonic() > self._turn_ends:
            raise TimeLimitError(
                f"the request ran past the operator's time limit of {self._time_limit / _HOUR:g} "
                "hours. Ask for fewer samples or steps, or have the operator raise --time-limit"
            )

    def start_waiting(self, reply_bytes: int = 0) -> None:
        """The server now waits for the client to send, or to take a reply of this size."""
        self._deadline = time.monotonic() + self._patience + self._earned(reply_bytes)

    def stop_waiting(self, received_bytes: int = 0) -> None:
        """The wait is over, and brought this much."""
        left, self._deadline = self.seconds_left, math.inf
        most = self._limits.idle_seconds if self.authenticated else math.inf
        self._patience = min(left + self._earned(received_bytes), most)
        self.bytes += received_bytes

    @property
    def seconds_left(self) -> float:
        """Until the server stops waiting for it."""
        return self._deadline - time.monotonic()

    def cut_off(self) -> None:
        """Ends its stream, as too slow."""
        self.too_slow = True
        self._disconnect()

    def _earned(self, size: int) -> float:
        return size / self._limits.slowest_bytes_per_second if self.authenticated else 0


# Set on the thread of a stream while it has a place.
current_client: ContextVar[Client | None] = ContextVar("current_client", default=None)


def require_turn() -> None:
    """For long work to call often: raises once its client has left, or has run out of time."""
    if client := current_client.get():
        client.require_turn()


class StreamQueue:
    """A few places with a queue before them. One tenant gets at most half of either.

    The queue is in order of arrival, but tenants take turns: when a tenant's stream ends, its
    waiting ones go to the back.
    """

    def __init__(self, places: int, queue: int) -> None:
        self._places, self._queue = places, queue
        self._inside: list[Client] = []
        self._waiting: list[Client] = []
        self._changed = threading.Condition()

    def enter(self, client: Client) -> None:
        """Returns once the client has a place, or is gone. Raises BusyError if it cannot wait."""
        with self._changed:
            if not (
                _has_room(self._inside, self._places, client)
                or _has_room(self._waiting, self._queue, client)
            ):
                raise BusyError
            self._waiting.append(client)
            self._fill_places()
            self._changed.wait_for(lambda: client.gone or client in self._inside)

    def leave(self, client: Client) -> None:
        """Frees the client's place, or its spot in the queue."""
        with self._changed:
            if client in self._waiting:
                self._waiting.remove(client)
            elif client in self._inside:
                self._inside.remove(client)
                self._waiting.sort(key=lambda each: each.tenant == client.tenant)
                self._fill_places()

    def wake(self) -> None:
        """Lets waiting clients that are gone notice it."""
        with self._changed:
            self._changed.notify_all()

    @property
    def inside(self) -> list[Client]:
        """The clients that have a place, the longest there first."""
        return list(self._inside)

    @property
    def waiting(self) -> int:
        """The length of the queue."""
        return len(self._waiting)

    def _fill_places(self) -> None:
        for client in list(self._waiting):
            if _has_room(self._inside, self._places, client):
                self._waiting.remove(client)
                self._inside.append(client)
        self._changed.notify_all()


def _has_room(clients: list[Client], size: int, client: Client) -> bool:
    own = sum(each.tenant == client.tenant for each in clients) if client.tenant else 0
    return len(clients) < size and own < max(1, size // 2)


class StreamQueues:
    """Strangers, exchanges and collections each have their own places, so none starves another."""

    def __init__(self, limits: Limits, exchanges: int) -> None:
        self._limits = limits
        self.strangers, self.exchanges, self.collections = self.all = tuple(
            StreamQueue(places, limits.waiting_streams)
            for places in (limits.streams, exchanges, limits.streams)
        )

    def cut_off_slow_clients(self) -> None:
        """Cuts off clients whose time is up, and silent strangers for whose places others wait."""
        late = [each for queue in self.all for each in queue.inside if each.seconds_left < 0]
        spare = self._limits.handshake_seconds - self._limits.crowded_handshake_seconds
        in_the_way = [each for each in self.strangers.inside if each.seconds_left < spare]
        for client in late + in_the_way[: self.strangers.waiting]:
            client.cut_off()
