"""Convolutions on a matrix unit that copy each pixel to local memory once for all the taps of the filter.

A tiled product copies its input again for each tap. Here a step takes a few channels of a patch of pixels with its
halo, and the unit reads that patch once for each tap, from a shifted corner.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

from texelc.compiler.builder.control import clamp
from texelc.compiler.builder.index import Index, unflatten, within
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.ir.geometry import is_depthwise
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Convolution, packable_weight
from texelc.compiler.kernels.contraction.tiled.operands import Feeding
from texelc.compiler.kernels.contraction.tiled.product import ON_UNITS as TILED
from texelc.compiler.kernels.contraction.tiled.product import Tiled
from texelc.compiler.kernels.contraction.tiled.shapes import Halo, Place, TiledConfig
from texelc.compiler.kernels.tiles.costs import product_costs
from texelc.compiler.kernels.tiles.fragments import column_of
from texelc.compiler.kernels.tiles.local import STRIP, LocalTile
from texelc.compiler.kernels.tiles.multiplier import Factors
from texelc.compiler.kernels.tiles.streams import Stream
from texelc.compiler.kernels.tiles.units import HALVES, UNITS, units_of
from texelc.compiler.kernels.views.view import Access
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import Shape
from texelc.runtime.format.costs import ProductCosts
from texelc.runtime.sizes.dim import upper

MARGIN = 0.9
"""It must promise this share of the time of a tiled product."""


class Strips(Convolution):
    """Its rows go down strips of `STRIP` pixels. The strips of all images form one column, with gaps between them.

    A gap is as high as the filter needs, so that a tile may span several strips.
    """

    def __init__(self, op: ir.OpView, shape: Shape) -> None:
        super().__init__(op, shape)
        (images, height, width), top = self._pixels, self._geometry.pads[0]
        self.halo = Halo(self._geometry.kernel, self._geometry.dilations)
        # The zeros above one strip also serve below the strip before it.
        gap = min(self.halo.rows, max(0, upper(self._source[0] - height) + top, self.halo.rows - top))
        self._column = images, ceil_div(width, STRIP), height + gap
        self.m = images * self._column[1] * self._column[2] * STRIP

    def _pixel(self, m: Index) -> list[Index]:
        image, strip, y, x = unflatten(m, [*self._column, STRIP])
        return [image, y, strip * STRIP + x]

    def output(self, batch: Index, m: Index, n: Index) -> list[Index]:
        image, y, x = self._pixel(m)
        return [image, batch * self.n + n, clamp(y, 0, self._pixels[1] - 1), clamp(x, 0, self._pixels[2] - 1)]

    def outside_gaps(self, m: Index) -> list[Index]:
        return within(self._pixel(m)[1:], self._pixels[1:])

    def patch(self, batch: Index, top: Index, line: Index, c: Index) -> Access:
        """Returns what a line holds of the patch for the rows from `top`."""
        image, strip, y = unflatten(top // STRIP + line // self.halo.pitch, self._column)
        place = self._geometry.source([y, strip * STRIP + line % self.halo.pitch], [0, 0])
        inside = within([image, c, *place], [self._pixels[0], self.channels, *self._source])
        return [image, batch * self.channels + c, *place], inside


class WithHalo(Tiled):
    """There is a subclass for each unit that reads local memory. The `depth` of a config counts channels."""

    kinds = ("conv",)
    product: Strips

    def _lay_out(self) -> Strips:
        return Strips(self.anchor, self.shape)

    @cached_property
    def _feeding(self) -> Feeding:
        return Feeding(self, self.unit, self.product.halo)

    def applies(self) -> bool:
        slides = get(self.anchor, "strides") == (1, 1) and not is_depthwise(self.anchor)
        is_plain = not self.in_words and not self.dispatch.stripe and packable_weight(self.dispatch) is not None
        is_able = slides and is_plain and super().applies() and self.product.taps > 1
        return is_able and any(self.is_valid(each.config) for each in self._estimator.candidates)

    @cached_property
    def costs(self) -> ProductCosts:
        return product_costs(self.target, self.unit, "halo-")

    def excuse(self) -> str | None:
        return None

    def is_suited(self) -> bool:
        rivals = (TILED[unit.name](self.dispatch, self.target) for unit in units_of(self.target))
        best = min(each.estimate(each.default()) for each in rivals if each.applies())
        return self._fills_unit and self.estimate(self.default()) < MARGIN * best

    def packing(self, config: TiledConfig) -> dict[int, Layout]:
        """The weights of a step lie together, tap after tap."""
        layout = Layout(order=(0, 2, 3, 4, 1), axis=2, block=config.tile[2])
        return {self.dispatch.reads[self.anchor.weight]: layout}

    def _streams(self, kernel: Kernel, config: TiledConfig, place: Place, tiles: Sequence[LocalTile]) -> list[Stream]:
        (m, n, k), product, (pixels, weights), unit = config.tile, self.product, tiles, self._feeding.unit
        assert unit is not None

        def pixel(step: Index, line: Index, c: Index) -> Access:
            return product.patch(place.batch, place.top, line, step * k + c)

        def weight(step: Index, line: Index, c: Index) -> Access:
            column = place.left + column_of(unit, line % n)
            return self._feeding.weight_access(place.batch, line // n, step * k + c, column)

        lines, piece = product.halo.lines(m), self._feeding.pieces[0]
        return [
            Stream(self.operand(kernel, 0), lines, k, piece, pixel, pixels.offset, in_halves=True),
            Stream(self.operand(kernel, 1), product.taps * n, k, HALVES, weight, weights.offset, in_halves=True),
        ]

    def _factors(self, config: TiledConfig, lhs: Any, rhs: Any) -> Factors:
        halo, taps, columns = self.product.halo, self.product.taps, config.tile[1]
        return Factors(taps, lambda tap: (lhs.from_line(halo.shift(tap), halo.pitch), rhs.from_line(tap * columns)))


ON_UNITS: list[type[WithHalo]] = [
    type("WithHalo", (WithHalo,), {"name": f"halo-{unit.name}", "unit": unit})
    for unit in UNITS
    if unit.source != "global"
]
