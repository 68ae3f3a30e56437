"""texelc compiles ONNX models to OpenCL and runs them."""
