"""The lowerings of ONNX ops, one file per family. `coverage` imports them all."""
