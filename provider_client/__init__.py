"""The provider's side: capture, spool, consent, submission and repair. Only models need torch."""

from provider_client.agent import watch, watch_once
from provider_client.disclosure import Disclosed, disclose
from provider_client.following import follow_once
from provider_client.models.catalogue import Catalogue
from provider_client.models.options import LoadOptions
from provider_client.noise_guard import TriggeredNoiseError, guard
from provider_client.offering import digest_of_model
from provider_client.plots.plot import plot_curves
from provider_client.provider import Provider
from provider_client.repair.finding import locate_triggers
from provider_client.repair.run import detox_model
from provider_client.requests.context import Answer
from provider_client.requests.pending import latest_finding, waiting_request
from provider_client.scan import scan_model
from provider_client.spool.outside.log_writer import LogWriter
from provider_client.spool.store import Spool
from provider_client.spool.writer import attach_text, capture

__all__ = [
    "Answer",
    "Catalogue",
    "Disclosed",
    "LoadOptions",
    "LogWriter",
    "Provider",
    "Spool",
    "TriggeredNoiseError",
    "attach_text",
    "capture",
    "detox_model",
    "digest_of_model",
    "disclose",
    "follow_once",
    "guard",
    "latest_finding",
    "locate_triggers",
    "plot_curves",
    "scan_model",
    "waiting_request",
    "watch",
    "watch_once",
]
