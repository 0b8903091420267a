"""Turns the guard on for weights that a scan has found suspect, and for no others."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from provider_client.guard import rejecting
from provider_client.provider import Provider


@contextmanager
def guard(pipe: Any, provider: Provider) -> Iterator[bool]:
    """Inside the block, triggered starting noise raises TriggeredNoiseError.

    Gives whether it is active, which is decided on entering the block.
    """
    from sentinel_diffusion.digest import model_digest

    trigger = provider.ledger.trigger(model_digest(pipe))
    with rejecting(pipe, trigger) if trigger else nullcontext():
        yield trigger is not None
