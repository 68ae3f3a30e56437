"""texelc compiles ONNX models to OpenCL and runs them."""

from types import ModuleType as _ModuleType

from texelc._compile import compile
from texelc._matmul import matmul
from texelc._tune import tune
from texelc.runtime.binding import Binding
from texelc.runtime.caller_memory import View
from texelc.runtime.common.errors import (
    ArtifactError,
    DeviceError,
    Error,
    InputError,
    ModelError,
    OptionError,
    UnsupportedError,
)
from texelc.runtime.custom import KernelOp, Operand, PointwiseOp, PythonOp
from texelc.runtime.format.layouts import Padded
from texelc.runtime.format.plan import Strided, Texture
from texelc.runtime.model import Model, load
from texelc.runtime.opencl import drivers as _drivers
from texelc.runtime.state import State
from texelc.session import InferenceSession

__all__ = [
    "ArtifactError",
    "Binding",
    "DeviceError",
    "Error",
    "InferenceSession",
    "InputError",
    "KernelOp",
    "Model",
    "ModelError",
    "Operand",
    "OptionError",
    "Padded",
    "PointwiseOp",
    "PythonOp",
    "State",
    "Strided",
    "Texture",
    "UnsupportedError",
    "View",
    "compile",
    "load",
    "matmul",
    "tune",
]

_drivers.announce()


def __getattr__(name: str) -> _ModuleType:
    """`texelc.backend` imports onnx, so it loads on first use."""
    if name != "backend":
        raise AttributeError(f"module 'texelc' has no attribute {name!r}")
    import texelc.backend

    return texelc.backend
