"""A view of one tile of a tensor that never leaves its kernel, in private or local memory."""

from texelc.compiler.builder.control import when
from texelc.compiler.builder.index import Bounds, Coords, Index, address, within
from texelc.compiler.builder.values import Val
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.storage import Stored
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape


class Scratch(Stored):
    """The tile has `extent` elements from `origin`, and may reach beyond the tensor.

    Such a halo holds the padding, and the channels are rounded up to whole vectors, so no read needs a test.
    """

    has_halo = True

    def __init__(self, tensor: ir.Value, array: Array, origin: Coords, extent: Shape, strides: Shape) -> None:
        super().__init__(tensor, array.memory, private=None)  # type: ignore[arg-type]
        self._origin, self._tile, self._strides = origin, extent, strides

    def _local(self, coords: Coords) -> list[Index]:
        return [index - start for index, start in zip(coords, self._origin, strict=True)]

    def offset(self, coords: Coords) -> Index:
        return address(self._local(coords), self._strides)

    def bounds(self, coords: Coords) -> list[Index]:
        return []

    def store(self, coords: Coords, value: Val, bounds: Bounds = ()) -> None:
        with when(within(self._local(coords), self._tile)):
            self._array[self.offset(coords)] = value
