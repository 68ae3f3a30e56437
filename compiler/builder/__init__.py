"""Builds scalar and vector MLIR from Python: the bodies of `linalg` ops, and kernels."""
