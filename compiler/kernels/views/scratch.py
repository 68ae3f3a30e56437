"""A view of one tile of a tensor that never leaves its kernel, in private or local memory."""

import operator

from texelc.compiler.builder.index import Bounds, Coords, Index, address
from texelc.compiler.builder.values import Val
from texelc.compiler.kernels.views.arrays import Array
from texelc.compiler.kernels.views.storage import Stored
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape


class Scratch(Stored):
    """The tile starts at `origin`, and may reach beyond the tensor.

    Such a halo holds the padding, and the channels are rounded up to whole vectors, so no read needs a test.
    """

    has_halo = True

    def __init__(self, tensor: ir.Value, array: Array, origin: Coords, strides: Shape) -> None:
        super().__init__(tensor, array.memory, private=None)  # type: ignore[arg-type]
        self._origin, self._strides = origin, strides

    def offset(self, coords: Coords) -> Index:
        return address(list(map(operator.sub, coords, self._origin)), self._strides)

    def bounds(self, coords: Coords) -> list[Index]:
        return []

    def store(self, coords: Coords, value: Val, bounds: Bounds = ()) -> None:
        self._array[self.offset(coords)] = value
