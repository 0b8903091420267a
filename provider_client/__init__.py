"""The provider's side: capture, spool, consent, submission and repair. Only models need torch."""

from provider_client.answering import Answer
from provider_client.capture import capture
from provider_client.curves_plot import plot_curves
from provider_client.gate import locate_triggers
from provider_client.guard import TriggeredNoiseError
from provider_client.guarding import guard
from provider_client.provider import Provider
from provider_client.repairing import detox_model
from provider_client.scanning import scan_model
from provider_client.spool import Spool
from provider_client.watching import watch_once

__all__ = [
    "Answer",
    "Provider",
    "Spool",
    "TriggeredNoiseError",
    "capture",
    "detox_model",
    "guard",
    "locate_triggers",
    "plot_curves",
    "scan_model",
    "watch_once",
]
