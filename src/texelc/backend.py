"""The standard `onnx.backend` interface, which ONNX's own test runner drives."""

from texelc.interfaces.onnx_backend import Backend, BackendRep

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
