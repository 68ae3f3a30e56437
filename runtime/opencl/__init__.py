"""Devices and their memory, with the workarounds that drivers need."""
