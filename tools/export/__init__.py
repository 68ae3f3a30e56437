"""Writes a compiled model as C, for programs that have no Python."""
