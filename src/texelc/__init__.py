"""texelc compiles ONNX models to OpenCL and runs them."""

from texelc._compile import compile
from texelc.runtime import drivers as _drivers
from texelc.runtime.binding import Binding
from texelc.runtime.borrowed import View
from texelc.runtime.errors import (
    ArtifactError,
    DeviceError,
    Error,
    InputError,
    ModelError,
    OptionError,
    UnsupportedError,
)
from texelc.runtime.layouts import Padded
from texelc.runtime.model import Model, load
from texelc.runtime.plan import Strided, Texture

__all__ = [
    "ArtifactError",
    "Binding",
    "DeviceError",
    "Error",
    "InputError",
    "Model",
    "ModelError",
    "OptionError",
    "Padded",
    "Strided",
    "Texture",
    "UnsupportedError",
    "View",
    "compile",
    "load",
]

_drivers.announce()
