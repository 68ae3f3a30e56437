"""Joins chains of reshapes and of transposes, and nests concatenations.

reshape(reshape(x))            ->    reshape(x)
transpose(transpose(x, p), q)  ->    transpose(x, p∘q)
concat(a, b); concat(a, b, c)  ->    concat(concat(a, b), c)
"""

from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.rewriting import permutation, replacing, rewrite
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of


def _join(op: ir.OpView) -> Tensor | None:
    if ops.name_of(op) == "nn.reshape" and (first := ops.producer(op.input, "nn.reshape")) is not None:
        with replacing(op, [first]):
            return tensors.reshape(Tensor.of(first.input), shape_of(op.result))
    if (outer := permutation(op.result)) and (inner := permutation(outer[0])):
        with replacing(op, [outer[0].owner]):
            return tensors.transpose(Tensor.of(inner[0]), [inner[1][axis] for axis in outer[1]])
    return None


class _Concatenations:
    """Makes each concatenation extend the longest earlier one that it starts with, as in a dense block.

    They can then all lie in one buffer, where otherwise each would copy what the one before it holds.
    """

    def __init__(self) -> None:
        self._leaves: dict[tuple[int, ir.Value], tuple[ir.Value, ...]] = {}
        self._joined: dict[tuple[int, tuple[ir.Value, ...]], ir.Value] = {}

    def __call__(self, op: ir.OpView) -> Tensor | None:
        if ops.name_of(op) != "tensor.concat":
            return None
        axis, operands = get(op, "dim"), list(op.operands)
        leaves = tuple(leaf for each in operands for leaf in self._leaves.get((axis, each), (each,)))
        count = next((n for n in range(len(leaves) - 1, 1, -1) if (axis, leaves[:n]) in self._joined), 0)
        nested = None
        if count and (start := self._joined[axis, leaves[:count]]) != operands[0]:
            with replacing(op):
                nested = tensors.concat(list(map(Tensor.of, (start, *leaves[count:]))), axis)
        result = op.result if nested is None else nested.value
        self._leaves[axis, result], self._joined[axis, leaves] = leaves, result
        return nested


def run(module: ir.Module) -> None:
    rewrite(module, _join)
    rewrite(module, _Concatenations())
