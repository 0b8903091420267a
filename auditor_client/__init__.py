"""The auditor's side: requests, the ledger, and receiving and verifying reports."""

from auditor_client.auditor import Auditor, Issued, Received, verify
from auditor_client.ledger import Standing
from auditor_client.presenting import Presented, present

__all__ = ["Auditor", "Issued", "Presented", "Received", "Standing", "present", "verify"]
