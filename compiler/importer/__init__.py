"""ONNX to MLIR."""
