"""The MLIR bindings and the `nn`, `mem` and `ocl` dialects."""
