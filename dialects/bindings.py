"""The one import of the MLIR bindings, so that moving to another build changes this file alone."""

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.passmanager import PassManager

# The bindings look for a module named after each op's dialect, and search again at every handle until they find one.
ext._cext.globals.append_dialect_search_prefix("texelc.dialects")

__all__ = ["PassManager", "ext", "ir"]
