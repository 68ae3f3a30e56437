"""The one import of the MLIR bindings, so that moving to another build changes this file alone."""

import sys
from types import ModuleType

from torch_mlir import ir
from torch_mlir.dialects import ext
from torch_mlir.passmanager import PassManager

# The bindings look for a module named after each op's dialect, and search again at every handle until they find one.
# Upstream's own modules only hold classes that we do not use. They are slow to import, and make each handle slower.
_UPSTREAM = "arith builtin func gpu linalg math memref scf tensor vector"
sys.modules.update({f"texelc.dialects.{name}": ModuleType(name) for name in _UPSTREAM.split()})
ext._cext.globals.dialect_search_modules = ["texelc.dialects", *ext._cext.globals.dialect_search_modules]

__all__ = ["PassManager", "ext", "ir"]
