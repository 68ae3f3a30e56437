"""The geometry that convolutions and pools share."""

from collections.abc import Sequence
from dataclasses import dataclass

from texelc.compiler.builder.index import Coords, Index, Indexish
from texelc.compiler.ir import ops
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, shape_of


@dataclass(frozen=True)
class Geometry:
    kernel: Shape
    strides: Shape
    dilations: Shape
    pads: Shape

    @staticmethod
    def of(op: ir.OpView) -> "Geometry":
        kernel = shape_of(op.weight)[3:] if ops.name_of(op) == "nn.conv" else get(op, "kernel")
        return Geometry(kernel, get(op, "strides"), get(op, "dilations"), get(op, "pads"))

    def reach(self, axis: int) -> tuple[int, int, int]:
        """Returns a step, a start and an extent: index `i` of a spatial axis reads so many from `i·step + start`."""
        return self.strides[axis], -self.pads[axis], (self.kernel[axis] - 1) * self.dilations[axis] + 1

    def source(self, position: Coords, tap: Sequence[Indexish]) -> list[Index]:
        """The spatial coordinates that one tap reads for the output at `position`."""
        axes = zip(position, tap, self.strides, self.dilations, self.pads, strict=True)
        return [index * stride + offset * dilation - pad for index, offset, stride, dilation, pad in axes]


def is_depthwise(conv: ir.OpView) -> bool:
    groups, _, inputs, *_ = shape_of(conv.weight)
    return groups > 1 and inputs == 1


def weight_axes(op: ir.OpView) -> tuple[tuple[int, ...], int]:
    """The order in which a product walks its second operand, and the axis of the output channels."""
    rank = len(shape_of(op.operands[1]))
    if ops.name_of(op) != "nn.conv":
        return (*range(rank - 2), rank - 1, rank - 2), rank - 1
    one_per_group = is_depthwise(op) and shape_of(op.weight)[1] == 1
    return (0, 1, *range(3, rank), 2), 0 if one_per_group else 1


def channels_last(order: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return (*(other for other in order if other != axis), axis)
