"""The one import of the MLIR bindings, so that moving to another build changes this file alone."""

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.passmanager import PassManager

__all__ = ["PassManager", "ext", "ir"]
