"""Quantised tensors in the IR: codes, with the scales and zero points that turn them into numbers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import prod

from texelc.compiler.ir import tensors
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, dtype_of
from texelc.runtime.sizes.dim import is_long


def number(value: float, rank: int = 0, dtype: str = "float32") -> Tensor:
    """Returns a constant of one element, whose value the passes can see."""
    return tensors.build("nn.derive", (1,) * rank, dtype, [None, None], kind="number", axes=[float(value)])


def number_in(tensor: Tensor) -> float | None:
    """Returns the value of a constant that `number` made, or None for any other tensor."""
    op = tensor.value.owner
    return get(op, "axes")[0] if isinstance(op, nn.DeriveOp) and get(op, "kind") == "number" else None


def untransposed(constant: ir.Value) -> tuple[ir.Value, Shape]:
    """Returns the constant of which this one is a transpose, and for each axis of this one, that axis of it."""
    axes = tuple(range(len(Tensor.of(constant).shape)))
    while isinstance(op := constant.owner, nn.DeriveOp) and get(op, "kind") == "transpose":
        constant, axes = op.operands[0], tuple(get(op, "axes")[axis] for axis in axes)
    return constant, axes


def _reshaped(parameter: Tensor, shape: Sequence[int]) -> Tensor:
    value = number_in(parameter)
    return tensors.reshape(parameter, shape) if value is None else number(value, len(shape), parameter.dtype)


def _runs(before: Shape, after: Shape) -> list[tuple[list[int], list[int]]]:
    """Pairs the shortest runs of axes that hold the same elements before and after a reshape. It skips axes of 1."""
    old, new = ([axis for axis, size in enumerate(shape) if is_long(size)] for shape in (before, after))
    runs = []
    while old:
        left, right = [old.pop(0)], [new.pop(0)]
        while excess := prod(before[axis] for axis in left) - prod(after[axis] for axis in right):
            (right if excess > 0 else left).append((new if excess > 0 else old).pop(0))
        runs.append((left, right))
    return runs


@dataclass(frozen=True)
class Quantized:
    """The operands and attributes of an `nn.dequantize`, whose docstring explains them."""

    codes: Tensor
    scales: Tensor | None
    zeros: Tensor | None
    zero: int
    signed: bool
    blocks: Shape
    dtype: str
    rounds_input: bool = False

    @staticmethod
    def of(value: ir.Value) -> Quantized | None:
        """Returns what `value` is dequantised from, or None if another op makes it."""
        if not isinstance(op := value.owner, nn.DequantizeOp):
            return None
        scales, zeros = (None if each is None else Tensor.of(each) for each in (op.scales, op.zeros))
        zero, signed, blocks = (get(op, name) for name in ("zero", "signed", "blocks"))
        rounds = nn.ROUNDS_INPUT in op.attributes
        return Quantized(Tensor.of(op.codes), scales, zeros, zero, bool(signed), blocks, dtype_of(value), rounds)

    @staticmethod
    def weight(value: ir.Value) -> Quantized | None:
        """Is like `of`, but for constants only."""
        found = Quantized.of(value)
        return found if found and all(map(nn.is_constant, value.owner.operands)) else None

    def build(self) -> Tensor:
        operands = [self.codes, self.scales, self.zeros]
        attributes = {"zero": self.zero, "signed": int(self.signed), "blocks": self.blocks}
        attributes |= {nn.ROUNDS_INPUT: True} if self.rounds_input else {}
        return tensors.build("nn.dequantize", self.codes.shape, self.dtype, operands, **attributes)

    @property
    def parameters(self) -> list[Tensor]:
        return [each for each in (self.scales, self.zeros) if each is not None]

    def varies_along(self, axis: int) -> bool:
        """Tells whether the indices of an axis have different scales or zero points."""
        return any(is_long(each.shape[axis]) for each in self.parameters)

    def transposed(self, order: Sequence[int]) -> Quantized:
        def moved(parameter: Tensor | None) -> Tensor | None:
            return parameter and (tensors.transpose(parameter, order) if is_long(prod(parameter.shape)) else parameter)

        codes, blocks = tensors.transpose(self.codes, order), tuple(self.blocks[axis] for axis in order)
        return replace(self, codes=codes, scales=moved(self.scales), zeros=moved(self.zeros), blocks=blocks)

    def reshaped(self, shape: Shape) -> Quantized | None:
        """Returns the same numbers in another shape, or None if its axes would cut across the blocks."""
        sizes, blocks = [1] * len(shape), [1] * len(shape)
        for old, new in _runs(self.codes.shape, shape):
            if not any(map(self.varies_along, old)):
                continue
            block = self.blocks[old[-1]]
            fits = len(old) == len(new) == 1 or self.codes.shape[old[-1]] % block == shape[new[-1]] % block == 0
            if not fits or not all(map(self.varies_along, old)) or any(self.blocks[axis] > 1 for axis in old[:-1]):
                return None
            blocks[new[-1]] = block
            for axis in new:
                sizes[axis] = -(-shape[axis] // blocks[axis])
        if any(prod(each.shape) not in (1, prod(sizes)) for each in self.parameters):
            return None
        scales, zeros = (
            each and _reshaped(each, sizes if is_long(prod(each.shape)) else [1] * len(shape))
            for each in (self.scales, self.zeros)
        )
        return replace(self, codes=tensors.reshape(self.codes, shape), scales=scales, zeros=zeros, blocks=tuple(blocks))

    @property
    def format(self) -> tuple:
        """Two matrices can be joined side by side if this is equal."""
        parameters = (each and (each.dtype, each.shape[:-1]) for each in (self.scales, self.zeros))
        whole_blocks = self.codes.shape[-1] % self.blocks[-1] == 0 or self.codes.value
        return self.codes.dtype, *parameters, self.zero, self.signed, self.blocks, whole_blocks, self.rounds_input

    def beside(self, other: Quantized) -> Quantized:
        """Joins two constants of one format along their last axis."""

        def joined(lhs: Tensor | None, rhs: Tensor | None, block: int) -> Tensor | None:
            if lhs is None or rhs is None:
                return None
            widths = (-(-each.codes.shape[-1] // block) for each in (self, other))
            first, second = (
                each if each.shape[-1] == width else tensors.derive("broadcast", (*each.shape[:-1], width), each)
                for each, width in zip((lhs, rhs), widths, strict=True)
            )
            shape = (*first.shape[:-1], first.shape[-1] + second.shape[-1])
            return tensors.derive("concat", shape, first, second, axes=(len(shape) - 1,))

        codes, block = joined(self.codes, other.codes, 1), self.blocks[-1]
        scales, zeros = joined(self.scales, other.scales, block), joined(self.zeros, other.zeros, block)
        return replace(self, codes=codes or self.codes, scales=scales, zeros=zeros)
