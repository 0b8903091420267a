"""The lines of JSON between a host and its enclave process.

The host sends `HostSettings`, and gets `Started` or `Failed`. On SGX it first gets `Quoted`, which
it answers with `HostCollateral`; it may send a newer one at any later time. While it serves,
the enclave sends `Event`s and the host may send `Admit`, until the host sends `Stop`.
"""

import logging
import sys
import threading
from contextlib import suppress
from contextvars import ContextVar
from typing import Literal

from sentinel_core.documents.exchange.evidence import Collateral
from sentinel_core.encoding import Hex256, Record, encode
from sentinel_core.limits import LIMITS

Call = Literal["exchange", "collect"]
Ending = Literal["done", "refused", "busy", "too_slow", "broken"]
# Set on the thread of a stream that has authenticated.
serving_tenant = ContextVar("serving_tenant", default=False)
_one_line_at_a_time = threading.Lock()


class HostSettings(Record, frozen=True, kw_only=True, omit_defaults=True):
    """What the operator chooses. It is outside the measurement, so it may not bear on security.

    Under Gramine the manifest says where the state is, and `state` is not used.
    """

    listen: str
    state: str
    admitted: tuple[Hex256, ...]
    # For one exchange, from the moment that it has a place.
    time_limit_seconds: float | None = None


class Quoted(Record, frozen=True, kw_only=True, tag="quoted"):
    """The enclave's quote, for which it needs collateral."""

    quote: bytes


class HostCollateral(Record, frozen=True, kw_only=True, tag="collateral"):
    """Collateral for the enclave to pass on. Each verifier checks Intel's signatures itself."""

    collateral: Collateral


class Admit(Record, frozen=True, kw_only=True, tag="admit"):
    """All the keys to serve from now on."""

    keys: tuple[Hex256, ...]


class Stop(Record, frozen=True, kw_only=True, tag="stop"):
    """Take no new stream, and give the running ones this long to end."""

    grace_seconds: float


class Started(Record, frozen=True, kw_only=True, tag="started"):
    """The enclave is serving."""

    address: str
    measurement: str
    simulated: bool


class Failed(Record, frozen=True, kw_only=True, tag="failed"):
    """The enclave cannot start."""

    reason: str


class Logged(Record, frozen=True, kw_only=True, tag="logged"):
    """A line for the log. Unless it is about a `tenant`, any stranger may have caused it."""

    level: str
    message: str
    tenant: bool


class Authenticated(Record, frozen=True, kw_only=True, tag="authenticated"):
    """A stream's client has proved an admitted key."""

    call: Call


class Ended(Record, frozen=True, kw_only=True, tag="ended"):
    """A stream, by its size and timing, which the host can see on the network anyway."""

    call: Call
    ending: Ending
    tenant: bool
    seconds: float
    received_bytes: int


Event = Logged | Authenticated | Ended


class HostHandler(logging.Handler):
    """Sends the enclave's log records to the host."""

    def emit(self, record: logging.LogRecord) -> None:
        # Without the traceback, which may quote a log or a prompt.
        level, message = record.levelname.lower(), record.getMessage()[: LIMITS.log_line_characters]
        tell_host(Logged(level=level, message=message, tenant=serving_tenant.get()))


def tell_host(message: Record) -> None:
    """Writes one message to the host, on standard output."""
    # The death of the host is no failure of the stream that happens to be logging.
    with _one_line_at_a_time, suppress(BrokenPipeError):
        sys.stdout.write(encode(message).decode() + "\n")
        sys.stdout.flush()
