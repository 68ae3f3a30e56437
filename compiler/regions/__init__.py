"""Which dispatches belong in a region."""
