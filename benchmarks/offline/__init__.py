"""The compilers of GPUs that this machine does not have."""
