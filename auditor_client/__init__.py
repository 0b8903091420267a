"""The auditor's side: requests, the ledger, and receiving and verifying reports."""

from auditor_client.agent import watch_once
from auditor_client.auditor import Auditor, Issued, Received, verify
from auditor_client.disclosure import Accepted, accept_disclosure
from auditor_client.reports.presenting import Presented, PresentedAll, present, present_all
from auditor_client.standing import Standing

__all__ = [
    "Accepted",
    "Auditor",
    "Issued",
    "Presented",
    "PresentedAll",
    "Received",
    "Standing",
    "accept_disclosure",
    "present",
    "present_all",
    "verify",
    "watch_once",
]
