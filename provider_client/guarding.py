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
    from provider_client.diffusion.fingerprint import unet_fingerprint

    trigger = provider.ledger.trigger(unet_fingerprint(pipe))
    with rejecting(pipe, trigger) if trigger else nullcontext():
        yield trigger is not None
