"""Searching, measuring and recording kernel configs."""
