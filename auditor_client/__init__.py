"""The auditor's side: requests, the ledger, and receiving and verifying reports."""

from auditor_client.auditor import Auditor, Issued, Received, verify
from auditor_client.reports.presenting import Presented, present
from auditor_client.standing import Standing

__all__ = ["Auditor", "Issued", "Presented", "Received", "Standing", "present", "verify"]
