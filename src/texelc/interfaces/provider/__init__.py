"""The execution provider for onnxruntime. `texelc.provider` is its public face."""
