"""Every failure that a user can cause."""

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


class ArtifactError(Error):
    """An artifact, tuning file or target profile cannot be read or written."""


class DeviceError(Error):
    """No suitable OpenCL device exists, or its driver failed."""
