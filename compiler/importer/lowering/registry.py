"""The table of lowerings, and what they share.

A lowering takes a node's inputs as positional arguments, None where one is left out, and its attributes as
keywords. It returns one value or several. If it has the keyword `site`, it also gets a `Site`.

ONNX has no schema for onnxruntime's ops, so a node of theirs is checked against its lowering's signature instead.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from texelc.compiler.importer.lowering.known import Known, is_computed
from texelc.compiler.importer.lowering.values import Value, supported
from texelc.compiler.importer.reading.files import dtype_name
from texelc.compiler.importer.reading.limits import MAX_NODES
from texelc.compiler.importer.reading.nodes import Graph
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.types import is_float
from texelc.runtime.common.errors import ModelError, UnsupportedError
from texelc.runtime.sizes.dim import NotGeneral, Size

Lowering = Callable[..., Any]
F = TypeVar("F", bound=Lowering)

Ints = Value | Sequence[int]
"""Integers that one opset passes as an attribute, and another as an input."""

LOWERINGS: dict[str, dict[int, Lowering]] = defaultdict(dict)
"""For each op, by the first opset that a lowering is for. An op outside the standard domain is named with its domain,
as in "com.microsoft.Gelu"."""


def op(*op_types: str, since: int = 1) -> Callable[[F], F]:
    def register(lowering: F) -> F:
        for op_type in op_types:
            LOWERINGS[op_type][since] = lowering
        return lowering

    return register


@dataclass(frozen=True)
class Site:
    """What a lowering may need to know besides inputs and attributes."""

    opset: int
    outputs: Sequence[str]
    run: Callable[[Graph, Sequence[Value]], list[Value]]
    """Lowers a subgraph on some inputs."""
    reserve: Callable[[int, Graph | int], None]
    """Refuses to unroll so many turns of a body, or of so many nodes, if that is past the limits."""
    lowered: Callable[[], int]
    """How many nodes the import has lowered so far."""
    truth: Callable[..., Size]
    """Gives 1 or 0 for a truth value, or a symbol for that if the device computes it."""
    most_unrolled: int
    """A loop of more turns is to be repeated by the host."""

    def wants(self, output: int) -> bool:
        return output < len(self.outputs) and bool(self.outputs[output])


class NotConstant(Exception):
    """These operands decide a shape or a branch, but are known only on the device."""

    def __init__(self, operands: Sequence[Tensor]) -> None:
        super().__init__()
        self.operands = operands


def require_constants(*operands: object) -> None:
    if unknown := [operand for operand in operands if is_computed(operand)]:
        raise NotConstant(unknown)


def numbers(operand: Value | Sequence[float] | float | None) -> list[Any]:
    """The elements of an attribute, or of an operand that decides a shape or a branch."""
    require_constants(operand)
    if isinstance(operand, Known) and is_float(operand.dtype):
        raise NotGeneral("it needs a fixed number, and gets one that is computed from an open size")
    array = operand.items if isinstance(operand, Known) else np.asarray(() if operand is None else operand)
    check(array.size <= MAX_NODES, f"{array.size} numbers are too many to describe a shape")
    return array.reshape(-1).tolist()


def number(operand: Value | float) -> Any:
    items = numbers(operand)
    check(len(items) == 1, f"needs one number, not {len(items)}")
    return items[0]


def check(condition: object, message: str) -> None:
    if not condition:
        raise ModelError(message)


def refuse(**features: object) -> None:
    """Raises for the first of these inputs or attributes that a node uses: any value, or a number other than 0."""
    for name, feature in features.items():
        if isinstance(feature, Value):
            raise UnsupportedError(f"the input {name} is not supported")
        if feature:
            raise UnsupportedError(f"the attribute {name} is not supported")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    check(value in choices, f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def check_rank(value: Value, name: str, least: int, most: int | None = None) -> None:
    fits = least <= len(value.shape) and (most is None or len(value.shape) <= most)
    ranks = f"at least {least}" if most is None else least if least == most else f"{least} to {most}"
    check(fits, f"{name} has the shape {list(value.shape)}, but needs {ranks} axes")


def check_shape(value: Value, name: str, shape: Sequence[int]) -> None:
    check(value.shape == tuple(shape), f"{name} has the shape {list(value.shape)}, but needs {list(shape)}")


def axis_of(axis: int, rank: int) -> int:
    check(-rank <= axis < rank, f"axis {axis} is out of range for a tensor of {rank} axes")
    return axis % rank


def axes_of(axes: Ints | None, rank: int) -> list[int]:
    result = [axis_of(axis, rank) for axis in numbers(axes)]
    check(len(set(result)) == len(result), f"the axes {result} repeat")
    return result


def element_type(code: int) -> str:
    return supported(dtype_name(code))
