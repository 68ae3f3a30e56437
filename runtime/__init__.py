"""Runs compiled plans. Imports numpy and pyopencl, never the compiler."""
