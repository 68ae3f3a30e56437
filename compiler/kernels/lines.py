"""Writes lines into the pool that holds a tensor of many states."""

from typing import Any

from texelc.compiler.builder.control import narrow, when
from texelc.compiler.builder.index import Bounds, Coords, variable, within
from texelc.compiler.builder.values import as_val, maximum, minimum
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.map import WriteRows
from texelc.dialects.types import shape_of


class WriteLines(WriteRows):
    """It runs over the new lines alone, of one pool or of two."""

    name = "write-lines"
    kinds = ("write_lines",)

    def _store(self, kernel: Kernel, coords: Coords, bounds: Bounds) -> None:
        row, column = coords
        for layer in self.dispatch.layers:
            write: Any = layer.anchor
            rows, lines = map(kernel.view, write.operands)
            output, count = kernel.outputs[list(self.dispatch.writes).index(write.result)], shape_of(write.result)[0]
            line = variable(maximum(minimum(lines.load([row]).cast("index"), count - 1), -1), -1, count - 1)
            with when([line]):
                placed, inside = [narrow(line, 0, count - 1), column], within(coords, self.shape)
                if len(kernel.outputs) > len(self.dispatch.layers):
                    old_rows, offsets = kernel.outputs[1:]
                    old_rows.store(coords, output.load(placed), inside)
                    offsets.store([row], as_val(placed[0] * self.shape[1], "int32"), [])
                kernel.for_layer(layer, (), output).store(placed, rows.load(coords), inside)
