"""Turns a finished module into OpenCL C and a plan."""
