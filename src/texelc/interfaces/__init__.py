"""Other runtimes' interfaces to texelc: those of onnxruntime, PyTorch and `onnx.backend`."""
