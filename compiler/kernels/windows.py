"""The geometry that convolutions and pools share."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from texelc.compiler import ops
from texelc.compiler.builder.index import Bounds, Coords, Index, Indexish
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

    def source(self, position: Coords, tap: Sequence[Indexish]) -> list[Index]:
        """The spatial coordinates that one tap reads for the output at `position`."""
        axes = zip(position, tap, self.strides, self.dilations, self.pads, strict=True)
        return [index * stride + offset * dilation - pad for index, offset, stride, dilation, pad in axes]


def common_bounds(every: Iterable[Bounds]) -> list[Index]:
    """The bounds that all of several accesses have, in all lanes: one branch can skip them together."""
    first, *others = ({bound.key: bound for bound in bounds if bound.lanes == 1} for bounds in every)
    return [bound for key, bound in first.items() if all(key in other for other in others)]
