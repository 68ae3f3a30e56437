"""Matmul and convolution as one problem: for each batch, `out[m, n] = Σ lhs[m, tap, c] · rhs[tap, c, n]`.

A convolution is an implicit GEMM: its groups are the batches, its pixels the rows and its output channels the columns.
A product of bytes takes four channels in a word, and the schedules see each word as one channel.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from math import prod
from typing import ClassVar

from texelc.compiler.builder.index import Bounds, Index, broadcast, lane, unflatten, within
from texelc.compiler.builder.values import Val, join, multiply_add
from texelc.compiler.ir import ops
from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.geometry import Geometry, channels_last, is_depthwise, weight_axes
from texelc.compiler.kernels.base.dots import dot_bytes
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.schedule import C, Schedule
from texelc.compiler.kernels.tiles.units import HALVES
from texelc.compiler.kernels.views.view import Access, View
from texelc.compiler.kernels.views.words import BYTES
from texelc.dialects import mem, nn
from texelc.dialects.bindings import ir
from texelc.dialects.layout import WEAVE, Layout
from texelc.dialects.types import Shape, dtype_of, is_float, shape_of
from texelc.dialects.typical import typical
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import divides, is_long, lower

MANY_COLUMNS = 128
"""A weight with so many is worth padding to be woven."""


def packable_weight(dispatch: Dispatch) -> int | None:
    """The argument that holds the second operand of a product, if that is a constant in a buffer."""
    if dispatch.anchor is None or not dispatch.traits.is_product:
        return None
    number = dispatch.reads.get(dispatch.anchor.operands[1])
    if number is None or number not in dispatch.constants:
        return None
    return None if mem.layout_of(dispatch.arguments[number]).is_texture else number


def _channels_per_term(op: ir.OpView) -> int:
    return BYTES if nn.BYTES in op.attributes else 1


class Product(ABC):
    batches: int
    m: int
    n: int
    taps: int
    channels: int
    row_taps: int = 1
    """Taps along the last spatial axis."""
    lhs_axis: int
    """The axis of the first operand that holds the channels."""

    @property
    def k(self) -> int:
        return self.taps * self.channels

    @abstractmethod
    def output(self, batch: Index, m: Index, n: Index) -> list[Index]: ...

    def outside_gaps(self, m: Index) -> list[Index]:
        """Returns the bounds under which a row stands for a result, where some are only there to fill a tile."""
        return []

    @abstractmethod
    def lhs(self, kernel: Kernel, batch: Index, m: Index, tap: Index, c: Index) -> Access: ...

    @abstractmethod
    def rhs(self, batch: Index, tap: Index, c: Index, n: Index) -> list[Index]: ...


class Convolution(Product):
    lhs_axis = 1

    def __init__(self, op: ir.OpView, shape: Shape) -> None:
        self._geometry, self._pixels, self._source = Geometry.of(op), (shape[0], *shape[2:]), shape_of(op.input)[2:]
        self.batches, self.n, self.channels = shape_of(op.weight)[:3]
        self._input = op.input
        self.channels //= _channels_per_term(op)
        self.m, self.taps = prod(self._pixels), prod(self._geometry.kernel)
        self.row_taps = prod(self._geometry.kernel[-1:])

    def output(self, batch: Index, m: Index, n: Index) -> list[Index]:
        image, *position = unflatten(m, self._pixels)
        return [image, batch * self.n + n, *position]

    def lhs(self, kernel: Kernel, batch: Index, m: Index, tap: Index, c: Index) -> Access:
        image, _, *position = kernel.place(self.output(batch, m, Index()))
        place = self._geometry.source(position, unflatten(tap, self._geometry.kernel))
        return [image, batch * self.channels + c, *place], [] if kernel.view(self._input).has_halo else within(
            place, self._source
        )

    def rhs(self, batch: Index, tap: Index, c: Index, n: Index) -> list[Index]:
        return [batch, n, c, *unflatten(tap, self._geometry.kernel)]


class _Matmul(Product):
    taps = 1

    def __init__(self, op: ir.OpView, shape: Shape) -> None:
        self._lhs, self._rhs = shape_of(op.lhs), shape_of(op.rhs)
        rhs_batch = (*[1] * (len(shape) - len(self._rhs)), *self._rhs[:-2])
        batch_axes = max((axis + 1 for axis, size in enumerate(rhs_batch) if is_long(size)), default=0)
        self._batch, self._rows = shape[:batch_axes], shape[batch_axes:-1]  # axes that share one rhs count as rows
        self.batches, self.m, self.n, self.channels = prod(self._batch), prod(self._rows), shape[-1], self._lhs[-1]
        self.channels //= _channels_per_term(op)
        self.lhs_axis = len(self._lhs) - 1

    def output(self, batch: Index, m: Index, n: Index) -> list[Index]:
        return [*unflatten(batch, self._batch), *unflatten(m, self._rows), n]

    def lhs(self, kernel: Kernel, batch: Index, m: Index, tap: Index, c: Index) -> Access:
        return [*broadcast(kernel.place(self.output(batch, m, c))[:-1], self._lhs[:-1]), c], []

    def rhs(self, batch: Index, tap: Index, c: Index, n: Index) -> list[Index]:
        return [*broadcast(self.output(batch, Index(), n)[:-2], self._rhs[:-2]), c, n]


class Contraction(Schedule[C]):
    """What the schedules for products share."""

    kinds: ClassVar[tuple[str, ...]] = ("conv", "matmul")

    def __init__(self, dispatch: Dispatch, target: Target) -> None:
        super().__init__(dispatch, target)
        self._result_dtype, self.in_words = self.dtype, nn.BYTES in self.anchor.attributes
        if not is_float(self.dtype) and is_float(dtype_of(self.anchor.operands[0])):
            self.dtype = "float32"

    @property
    def stored_together(self) -> int:
        """So many neighbouring columns must reach the epilogue in one vector."""
        return ops.PAIR if self.dispatch.has_gate else 1

    def takes_norm(self) -> bool:
        """Tells whether it can read its input through the dispatch's norm."""
        return False

    def applies(self) -> bool:
        is_product = not isinstance(self.anchor, nn.ConvOp) or not is_depthwise(self.anchor)
        return is_product and (self.dispatch.norm is None or self.takes_norm())

    def gains_by_tier(self) -> bool:
        return not self.on_cpu or typical(self.product.m) < 48

    @cached_property
    def product(self) -> Product:
        return self._lay_out()

    def _lay_out(self) -> Product:
        return (Convolution if isinstance(self.anchor, nn.ConvOp) else _Matmul)(self.anchor, self.shape)

    @property
    def sizes(self) -> tuple[int, ...]:
        product = self.product
        return product.batches, product.m, product.n, product.taps, product.channels

    @property
    def flops(self) -> int:
        return 2 * prod(self.shape) * self.product.k * _channels_per_term(self.anchor)

    @cached_property
    def lhs_is_contiguous(self) -> bool:
        return self.dispatch.is_contiguous(self.anchor.operands[0], self.product.lhs_axis)

    def _packed(self, order: tuple[int, ...], width: int) -> dict[int, Layout]:
        number, (walk, axis) = packable_weight(self.dispatch), weight_axes(self.anchor)
        layout = Layout(order=order, axis=axis, block=width)
        layout = replace(layout, run_axis=walk[-1], run=BYTES) if self.in_words else layout
        return {} if number is None else {number: layout}

    def panels(self, width: int) -> dict[int, Layout]:
        """Packs the weight as panels of `width` columns, each contiguous."""
        return self._packed(weight_axes(self.anchor)[0], width)

    def plain_rows(self, width: int) -> dict[int, Layout]:
        """Packs the weight as a row-major `[k, n]` matrix, with rows padded to a multiple of `width`."""
        return self._packed(channels_last(*weight_axes(self.anchor)), width)

    @property
    def layout_for_units(self) -> Layout:
        """The weight has a row for each column of the result. Every schedule that may share it with a unit packs it so.

        Woven, the lines of a tile are neighbours in memory, and NVIDIA's copy engine can fetch them.
        """
        order, columns = weight_axes(self.anchor)
        multiple = HALVES if lower(self.product.n) >= MANY_COLUMNS else prod(WEAVE)
        is_woven = self.target.has("ptx_wgmma") and divides(multiple, self.product.n)
        return Layout(order=order, woven_axis=columns if is_woven else -1)

    @property
    def factors(self) -> list[ir.Value]:
        """These are the two tensors that it multiplies."""
        return list(self.anchor.operands)[:2]

    def operand(self, kernel: Kernel, number: int) -> View:
        """Returns the view that the coordinates of `product` address."""
        axis = weight_axes(self.anchor)[0][-1] if number else self.product.lhs_axis
        view = kernel.view(self.factors[number], in_words_along=axis if self.in_words else None)
        return view.in_halves if self.multiplies_halves else view

    @property
    def factor_dtype(self) -> str:
        return "float16" if self.multiplies_halves else self.dtype

    def add_product(self, lhs: Val, rhs: Val, total: Val) -> Val:
        return dot_bytes(self.target, lhs, rhs, total) if self.in_words else multiply_add(lhs, rhs, total)

    def _in_sum(self, tap: Index, c: Index) -> list[Index]:
        return within([tap, c], [self.product.taps, self.product.channels])

    def lhs_access(self, kernel: Kernel, batch: Index, m: Index, tap: Index, c: Index) -> Access:
        """Zero in the padding and past the end of the sum; unspecified past the last row."""
        coords, bounds = self.product.lhs(kernel, batch, m, tap, c)
        return coords, [*bounds, *self._in_sum(tap, c)]

    def load_lhs(self, kernel: Kernel, batch: Index, m: Index, tap: Index, c: Index) -> Val:
        return self.operand(kernel, 0).masked(*self.lhs_access(kernel, batch, m, tap, c)).cast(self.factor_dtype)

    def load_rhs(self, kernel: Kernel, batch: Index, tap: Index, c: Index, n: Index) -> Val:
        """Zero past the end of the sum; unspecified past the last column."""
        coords = self.product.rhs(batch, tap, c, n)
        return self.operand(kernel, 1).masked(coords, self._in_sum(tap, c)).cast(self.factor_dtype)

    def store(self, kernel: Kernel, batch: Index, m: Index, n: Index, value: Val, bounds: Bounds = ()) -> None:
        inside = [*within([m, n], [self.product.m, self.product.n]), *self.product.outside_gaps(m)]
        kernel.store(kernel.place(self.product.output(batch, m, n)), value.cast(self._result_dtype), [*bounds, *inside])

    def store_statistics(self, kernel: Kernel, batch: Index, m: Index, pair: Sequence[Val]) -> None:
        """Stores the mean and the factor of a row, for a dispatch that has those of its norm as a second result."""
        coords, _ = self.product.lhs(kernel, batch, m, Index(), lane(2))
        kernel.outputs[1].store(coords, join(pair), within([m], [self.product.m]))

    def exit_past_stripe(self, kernel: Kernel, batch: Index, top: Index) -> None:
        """Ends a work-group whose rows, from `top`, all lie beyond the stripe. A tile may span images of a batch."""
        stripe = self.dispatch.stripe
        if stripe and all(self.shape[a] == 1 or a == self.dispatch.channel_axis for a in range(stripe.axis)):
            kernel.exit_past_stripe(kernel.place(self.product.output(batch, top, Index())))
