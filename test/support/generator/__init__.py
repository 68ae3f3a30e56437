"""Random ONNX graphs, compiled with random settings and checked against onnxruntime."""
