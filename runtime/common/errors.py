"""Every failure that a user can cause, and the way to warn of less."""

import sys
import warnings

OUT_OF_MEMORY_ADVICE = "compile with a memory_budget or a weight_budget, or use smaller shapes"


class Error(Exception):
    """The base of all texelc errors."""


class ModelError(Error):
    """The ONNX model or MLIR module is missing, damaged or invalid."""


class UnsupportedError(Error):
    """The model is valid, but needs something that texelc or the target lacks."""


class OptionError(Error):
    """An option is invalid, or asks for something that cannot be met."""


class InputError(Error):
    """A feed or a binding does not fit the model."""


class OutOfRange(InputError, ModelError):
    """An index is out of range at compile time. Either the sizes of the inputs or the model itself may be at fault."""


class ArtifactError(Error):
    """An artifact, tuning file or target profile cannot be read or written."""


class DeviceError(Error):
    """No suitable OpenCL device exists, or its driver failed."""


def warn(message: str) -> None:
    """Gives a warning at the line of the caller's own code."""
    frame, level = sys._getframe(), 1
    while frame.f_back is not None and frame.f_globals.get("__name__", "").partition(".")[0] == "texelc":
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
