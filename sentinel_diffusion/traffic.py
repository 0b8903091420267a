"""Tells our own reruns and probes from a server's requests, which may share a pipeline."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_is_traffic = ContextVar("is_traffic", default=True)


@contextmanager
def not_traffic() -> Iterator[None]:
    """Capture ignores what this thread does inside the block."""
    token = _is_traffic.set(False)
    try:
        yield
    finally:
        _is_traffic.reset(token)


def is_traffic() -> bool:
    return _is_traffic.get()
