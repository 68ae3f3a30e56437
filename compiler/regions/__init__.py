"""Which ops belong together: dispatches in a region, and products in a gate."""
