"""Places every temporary in memory, and audits the result."""
