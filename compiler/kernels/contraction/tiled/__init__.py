"""Products whose operands pass through local memory a tile at a time."""
