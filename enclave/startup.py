"""The lines of JSON between a host and its enclave process.

The host sends `HostSettings`, and gets `Started` or `Failed`. On SGX it first gets `Quoted`, which
it answers with `HostCollateral`; it may send a newer one at any later time. While it serves,
the enclave sends the events of `enclave/events.py`, until the host sends `Stop`.
"""

from sentinel_core.encoding import Hex256, Record
from sentinel_core.evidence import Collateral


class HostSettings(Record, frozen=True, kw_only=True):
    """Read from standard input, outside the measurement. None of it may bear on security.

    Under Gramine the manifest says where the state is, and `state` is not used.
    """

    listen: str
    state: str
    admitted: tuple[Hex256, ...]


class Quoted(Record, frozen=True, kw_only=True, tag="quoted"):
    quote: bytes


class HostCollateral(Record, frozen=True, kw_only=True, tag="collateral"):
    """The enclave only passes it on. Each verifier checks Intel's signatures for itself."""

    collateral: Collateral


class Stop(Record, frozen=True, kw_only=True, tag="stop"):
    """Take no new stream, and give the running ones this long to end."""

    grace_seconds: float


class Started(Record, frozen=True, kw_only=True, tag="started"):
    address: str
    measurement: str
    simulated: bool


class Failed(Record, frozen=True, kw_only=True, tag="failed"):
    reason: str
