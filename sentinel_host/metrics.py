"""Prometheus metrics, from an enclave's events. No label names a party, a request or a verdict."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from pathlib import Path
from typing import get_args

import prometheus_client as prometheus

from enclave.runtime.host_messages import Authenticated, Call, Ended, Ending, Event, Started
from sentinel_core.errors import InputError

_CLIENTS = ("tenant", "stranger")
_SECONDS = (0.1, 1, 10, 60, 300, 1800, 3600, 4 * 3600, 24 * 3600)


class Metrics:
    """The counters of one enclave, whose state is in `state`."""

    def __init__(self, state: Path) -> None:
        self._registry = registry = prometheus.CollectorRegistry()
        self._streams = prometheus.Counter(
            "sentinel_streams", "Ended streams.", ["call", "ending", "client"], registry=registry
        )
        self._open = prometheus.Gauge(
            "sentinel_open_streams", "Tenants' streams, with those that queue.", registry=registry
        )
        self._seconds = prometheus.Histogram(
            "sentinel_stream_seconds",
            "How long tenants' streams took.",
            ["call"],
            buckets=_SECONDS,
            registry=registry,
        )
        self._bytes = prometheus.Counter(
            "sentinel_received_bytes", "Received on ended streams.", ["client"], registry=registry
        )
        self._errors = prometheus.Counter(
            "sentinel_errors", "Storage failures and internal errors.", registry=registry
        )
        prometheus.Gauge(
            "sentinel_waiting_reports", "Reports that await their auditors.", registry=registry
        ).set_function(lambda: sum(1 for _ in state.glob("outbox/*/*.parcel")))
        # A series that first appears at 1 has no increase, so no alert would see that event.
        for call, ending, client in product(get_args(Call), get_args(Ending), _CLIENTS):
            self._streams.labels(call, ending, client)
            self._seconds.labels(call)
            self._bytes.labels(client)

    def observe(self, event: Event) -> None:
        """Counts one of the enclave's events."""
        if isinstance(event, Authenticated):
            self._open.inc()
        elif isinstance(event, Ended):
            client = "tenant" if event.tenant else "stranger"
            self._streams.labels(event.call, event.ending, client).inc()
            self._bytes.labels(client).inc(event.received_bytes)
            if event.tenant:
                self._open.dec()
                self._seconds.labels(event.call).observe(event.seconds)
        elif event.level == "error":
            self._errors.inc()

    @contextmanager
    def serving(self, listen: str, started: Started, pid: int) -> Iterator[str]:
        """Serves them over HTTP, and gives the address, in which port 0 has become a free port."""
        prometheus.ProcessCollector("sentinel_enclave", lambda: pid, registry=self._registry)
        prometheus.Info("sentinel_enclave", "What runs.", registry=self._registry).info(
            {"measurement": started.measurement, "simulated": str(started.simulated).lower()}
        )
        host, _, port = listen.rpartition(":")
        try:
            server, _ = prometheus.start_http_server(int(port), host.strip("[]"), self._registry)
        except (OSError, ValueError, OverflowError):
            raise InputError(
                f"cannot serve metrics on {listen}: it is in use, or not HOST:PORT"
            ) from None
        try:
            yield f"{host}:{server.server_port}"
        finally:
            server.shutdown()
            server.server_close()
