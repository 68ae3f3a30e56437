"""The compiler: ONNX to MLIR to OpenCL C and a memory plan."""
