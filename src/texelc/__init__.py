"""texelc compiles ONNX models to OpenCL and runs them."""

from importlib import import_module as _import_module
from types import ModuleType as _ModuleType

from texelc._compile import compile
from texelc._matmul import matmul
from texelc._tune import tune
from texelc.interfaces.session import InferenceSession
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
from texelc.runtime.format.pictures import Picture
from texelc.runtime.format.plan import Strided, Texture
from texelc.runtime.model import Model, load
from texelc.runtime.opencl import drivers as _drivers
from texelc.runtime.state import State

__version__ = "0.2.0"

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
    "Picture",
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
    """`texelc.backend` and `texelc.provider` load on first use, since they need more than the runtime does."""
    if name not in ("backend", "provider"):
        raise AttributeError(f"module 'texelc' has no attribute {name!r}")
    return _import_module(f"texelc.{name}")
