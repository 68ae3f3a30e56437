"""The passes of the phase "simplify" that deal with quantised tensors."""
