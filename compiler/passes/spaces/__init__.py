"""Makes memory explicit, and chooses how each tensor is stored."""
