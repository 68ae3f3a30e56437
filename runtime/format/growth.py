"""How memory grows as sizes do. The runtime reads these numbers, and an export prints them into its C."""

HEADROOM = 1.5
"""Memory that has to grow for larger sizes takes this many times its need, so that it seldom moves."""
CACHE_ROWS = 256
"""A cache in a state starts with room for so many rows."""
CACHE_FACTOR = 2
"""A cache that is full grows by this factor."""
