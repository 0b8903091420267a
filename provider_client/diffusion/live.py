"""Sends every call of a pipeline to the spools that capture it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from provider_client.diffusion.recorder import record
from provider_client.spool import Spool
from sentinel_diffusion import schedule
from sentinel_diffusion.digest import model_digest
from sentinel_diffusion.interception import intercepted

logger = logging.getLogger("provider_client")


class _Spools(list[Spool]):
    """Shared with any copy of the pipeline made inside the block, which is thus captured too."""

    def __deepcopy__(self, memo: object) -> "_Spools":
        return self


_lock = threading.Lock()


@contextmanager
def capturing(pipe: Any, spool: Spool) -> Iterator[None]:
    # Fail here, before a user waits for an image.
    schedule.require_supported(pipe.scheduler)
    model_digest(pipe)
    with _lock:
        spools = vars(pipe).setdefault("_sentinel_spools", _Spools())
        spools.append(spool)
    try:
        with intercepted(pipe, __call__=_call):
            yield
    finally:
        with _lock:
            spools.remove(spool)
            if not spools:
                vars(pipe).pop("_sentinel_spools", None)


def _call(original: Callable[..., Any], pipe: Any, /, *args: Any, **kwargs: Any) -> Any:
    spools = {spool.folder: spool for spool in list(vars(pipe).get("_sentinel_spools", ()))}
    if not spools:
        return original(pipe, *args, **kwargs)
    output, entries = record(pipe, args, kwargs)
    if not entries[0].label.profile.has_window:
        logger.warning("this run has no step in the window, and will show as unchecked")
    for spool in spools.values():
        spool.add_or_mark_lost(entries)
    return output
