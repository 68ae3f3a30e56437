"""Small tensors, such as shapes, whose elements are formulas of the sizes that are known only at run time."""

import functools
from dataclasses import dataclass
from typing import TypeGuard

import numpy as np

from texelc.compiler.builder.index import Coords, flatten
from texelc.compiler.builder.values import Val, as_val, select
from texelc.compiler.ir import tensors
from texelc.compiler.ir.tensors import Tensor
from texelc.runtime.sizes.dim import is_open


@dataclass(frozen=True, eq=False)
class Known(Tensor):
    """Kernels can read it like any tensor, and lowerings can use its `items` to decide a shape."""

    items: np.ndarray


def is_computed(operand: object) -> TypeGuard[Tensor]:
    """Returns whether only the device knows the elements of an operand."""
    return isinstance(operand, Tensor) and not isinstance(operand, Known)


def array_of(items: object) -> np.ndarray:
    return np.array(items, object)


def whole_numbers(items: np.ndarray, dtype: str = "int64") -> Known | np.ndarray:
    """Returns an array of sizes as a value of the graph, which is a constant if none of them is open."""
    if not is_open(*items.flat):
        return items.astype(dtype)

    def body(coords: Coords) -> Val:
        position = as_val(flatten(coords, items.shape))
        first, *others = (as_val(item, dtype) for item in items.flat)
        return functools.reduce(
            lambda so_far, at: select(position.eq(at[0]), at[1], so_far), enumerate(others, 1), first
        )

    return Known(tensors.indexed(items.shape, dtype, body).value, items.shape, dtype, items)
