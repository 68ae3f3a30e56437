"""Runs one plan on a device."""
