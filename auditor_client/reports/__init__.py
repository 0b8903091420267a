"""A verified report as a page or a table, and the ledger as one page for all providers."""
