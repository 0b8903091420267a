"""Helpers for tests that fill a spool."""

from datetime import UTC, datetime

from provider_client.spool.store import Entry, Spool
from sentinel_core.documents.identity import Identity
from sentinel_core.documents.request import Period
from sentinel_core.logs.log import Extent
from sentinel_core.logs.prompt import main_text

ALWAYS = Period(datetime(1970, 1, 1, tzinfo=UTC), datetime(2200, 1, 1, tzinfo=UTC))


def new_spool(home, **bounds):
    Identity.create(home, "provider")
    return Spool(home, **bounds)


def draw(pipe, *prompt, seed=0, **settings):
    import torch

    generator = torch.Generator().manual_seed(seed)
    settings = {"num_inference_steps": 5, "output_type": "np", "generator": generator} | settings
    return pipe(*prompt, **settings).images


def labels(spool):
    return [spool.label(path) for path in spool.traffic()]


def kept(spool):
    """For each image: None if it is lost, or its prompt and whether it has a trajectory."""
    return [each and (main_text(each.prompt), each.profile.has_window) for each in labels(spool)]


def entries(spool):
    found = []
    for path in spool.traffic():
        with spool.open(path) as entry:
            found.append(Entry(entry.label, entry.log(Extent(entry.label.profile.calls, True))))
    return found
