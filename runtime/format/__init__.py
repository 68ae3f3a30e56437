"""Plans, targets and artifacts: what they hold, their checks and their migrations. No file here imports pyopencl."""
