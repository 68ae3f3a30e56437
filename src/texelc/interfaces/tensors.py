"""ONNX's element types as numpy's, and arrays over memory that another runtime owns."""

import ctypes
import functools
import math
from typing import Any

import numpy as np

from texelc.runtime.common.errors import InputError
from texelc.runtime.format.layouts import Shape

DTYPES = {1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 9: "bool"}
DTYPES |= {10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 16: "bfloat16"}
"""These element types lie in onnxruntime's memory as they do in numpy's. The keys are ONNX's numbers for them."""
_TYPE_NAMES = {"float32": "float", "float64": "double", "": "undefined"}


def type_name(dtype: str) -> str:
    """Returns onnxruntime's name for a tensor of some dtype, such as "tensor(float)"."""
    return f"tensor({_TYPE_NAMES.get(dtype, dtype)})"


@functools.cache
def dtype_numbered(code: int) -> np.dtype:
    """Returns the dtype for one of ONNX's numbers."""
    return np.dtype(DTYPES[code])


def dtype_from(element_type: Any) -> np.dtype:
    """Returns the dtype for a numpy type or for ONNX's number, as a caller gave it."""
    try:
        dtype = dtype_numbered(element_type) if isinstance(element_type, int) else np.dtype(element_type)
        if element_type is not None and dtype.name in DTYPES.values():
            return dtype
    except (KeyError, TypeError):
        pass
    raise InputError(f"{element_type!r:.80} is not a supported element type")


_ADDRESS_SPACE = ctypes.c_char * (2 ** (8 * ctypes.sizeof(ctypes.c_size_t) - 1) - 1)
"""ctypes makes a class for each length of array, so all tensors share one that is as long as can be."""


def array_at(address: int, dtype: np.dtype, shape: Shape) -> np.ndarray:
    """Returns an array over the memory at an address. It does not keep that memory alive."""
    if not (count := math.prod(shape)):
        return np.empty(shape, dtype)
    return np.frombuffer(_ADDRESS_SPACE.from_address(address), dtype, count).reshape(shape)
