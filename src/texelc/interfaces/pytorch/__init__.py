"""PyTorch's ways into texelc. This module does not import PyTorch; the others in the package do."""

import sys
from typing import Any


def as_onnx(source: Any) -> Any:
    """Returns one of PyTorch's exported programs as an ONNX model, and any other source as it is."""
    if "torch" not in sys.modules or not any(each.__module__.startswith("torch.") for each in type(source).__mro__):
        return source
    from texelc.interfaces.pytorch import programs

    return programs.onnx_of(source)
