"""The one line that a provider adds to its server."""

from contextlib import AbstractContextManager
from typing import Any

from provider_client.spool import Spool
from provider_client.spool_writer import SpoolWriter, Tally
from sentinel_core.errors import InputError
from sentinel_core.limits import MIB


def capture(
    pipe: Any, spool: Spool, *, rate: float = 1.0, queue_mib: float = 512
) -> AbstractContextManager[Tally]:
    """Logs the images that a diffusers pipeline makes inside the block, on any thread.

    The images are bit for bit what they would be without it, whatever goes wrong in here. Each
    call is logged with the chance `rate`. Up to `queue_mib` of logs wait in memory for the disk,
    and the end of the block or of the process waits for them.
    """
    from provider_client.diffusion.live import capturing

    if not (0 < rate <= 1 and queue_mib > 0):
        raise InputError("`rate` must be above 0 and at most 1, and `queue_mib` above 0")
    return capturing(pipe, SpoolWriter(spool, queue_mib * MIB), rate)
