"""Reads an ONNX file into checked graphs of nodes. It builds no IR."""
