"""A report, or a whole ledger, as one HTML page, for people who will not read JSON."""
