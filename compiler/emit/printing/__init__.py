"""The rows of the table by which `opencl.py` prints a kernel."""
