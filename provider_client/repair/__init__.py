"""From a finding to repaired weights. Only the top-level modules import without torch."""
