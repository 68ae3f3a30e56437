"""A view: a tensor that a kernel can read at logical coordinates, wherever it comes from."""

import functools
from abc import ABC, abstractmethod

from texelc.compiler.builder.control import branch, holds, unproven
from texelc.compiler.builder.index import Bounds, Coords, Index
from texelc.compiler.builder.values import Val, constant, once, select
from texelc.compiler.ir import ops
from texelc.compiler.kernels.views.status import Status
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.types import describe

Access = tuple[list[Index], list[Index]]
"""Coordinates, and the bounds outside which the element counts as zero."""


def working_dtype(dtype: str) -> str:
    """The type in which kernels compute on elements of `dtype`."""
    return "float32" if dtype == "float16" else dtype


def lanes_of(*groups: Coords) -> int:
    return max((index.lanes for group in groups for index in group), default=1)


def split_bounds(bounds: Bounds) -> tuple[list[Index], list[Index]]:
    """Of the bounds still to be tested, those that are the same in all lanes, and the rest."""
    bounds = unproven(bounds)
    uniform = [bound for bound in bounds if bound.lanes == 1 or bound.high < 0]
    return uniform, [bound for bound in bounds if bound not in uniform]


class View(ABC):
    has_halo = False
    """Just outside its shape, it holds what its reader pads it with."""
    fits_half = False
    """No finite element is too large for half, or the model itself says that they are halves."""

    def __init__(self, tensor: ir.Value) -> None:
        self.shape, dtype = describe(tensor.type)
        self.dtype, self.fits_half = working_dtype(dtype), dtype == "float16"
        is_computed = not isinstance(tensor.owner, mem.ReadOp)
        self._is_rounded = dtype == "float16" and is_computed and len(ops.users(tensor)) > 1

    def settled(self, value: Val) -> Val:
        """Returns a computed element as its readers see it.

        A float16 tensor is computed in float32, and rounded only where it is stored or cast. But one with several
        readers is rounded at once, or they might see different values.
        """
        return value.cast("float16").cast(self.dtype) if self._is_rounded else value

    def load(self, coords: Coords) -> Val:
        """The element in each lane of `coords`, or a scalar if all lanes agree.

        Any coordinates are safe. Outside the shape, the value is unspecified.
        """
        return once((self, *(index.key for index in coords)), lambda: self.settled(self._load(coords)))

    def masked(self, coords: Coords, bounds: Bounds, fill: float = 0) -> Val:
        """As `load` where `bounds` hold, and `fill` elsewhere."""
        uniform, varying = split_bounds(bounds)
        if not uniform and not varying:
            return self.load(coords)

        def build() -> Val:
            outside = constant(fill, self.dtype, lanes_of(coords, varying))

            def inside() -> list[Val]:
                value = self.load(coords).spread(outside.lanes)
                return [select(holds(varying), value, outside) if varying else value]

            return branch(uniform, [outside], inside)[0]

        return once((self, fill, *(index.key for index in (*coords, *uniform, *varying))), build)

    def before_rounding(self, value: Val) -> Val:
        """Returns loaded elements, which a product is about to round to half, and has them checked."""
        if not self.fits_half:
            Status.current().note_operand(value)
        return value

    @abstractmethod
    def _load(self, coords: Coords) -> Val: ...

    @functools.cached_property
    def in_halves(self) -> "View":
        """Gives the same floats as f16, for arithmetic in half precision."""
        return _Halved(self)


class _Halved(View):
    def __init__(self, source: View) -> None:
        self._source, self.shape, self.has_halo = source, source.shape, source.has_halo
        self.dtype, self._is_rounded = "float16", False

    def _load(self, coords: Coords) -> Val:
        return self._source.before_rounding(self._source.load(coords)).cast(self.dtype)
