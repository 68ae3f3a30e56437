"""Turns kernel source into programs, caches the binaries, and times kernels for the tuner."""
