"""The provider's side: capture, spool, consent, submission and repair. Only models need torch."""

from provider_client.answering import Answer
from provider_client.capture import capture
from provider_client.curves_plot import plot_curves
from provider_client.gate import locate_triggers
from provider_client.provider import Provider
from provider_client.repairing import detox_model
from provider_client.spool import Spool
from provider_client.watching import watch_once

__all__ = [
    "Answer",
    "Provider",
    "Spool",
    "capture",
    "detox_model",
    "locate_triggers",
    "plot_curves",
    "watch_once",
]
