"""Products in which each row takes the weight of its own expert.

A tile holds rows of one expert, which it finds by following their links. Any row could be the first of a tile, so the
launch has a tile for each. Those whose row belongs to an earlier tile end at once.
"""

import copy
from collections.abc import Callable, Iterator
from functools import cached_property

from texelc.compiler.builder.control import clamp
from texelc.compiler.builder.index import Index, variable
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.values import Val, as_val, maximum, minimum, once, select
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Product
from texelc.compiler.kernels.contraction.matvec import FloatMatvec, PackedProduct
from texelc.compiler.kernels.contraction.panel_tile import PanelConfig
from texelc.compiler.kernels.contraction.panels import PanelProduct
from texelc.compiler.kernels.contraction.rounded import RoundedProduct
from texelc.compiler.kernels.views.view import Access
from texelc.dialects.layout import Layout
from texelc.dialects.types import shape_of
from texelc.dialects.typical import typical
from texelc.runtime.sizes.dim import Size


def _up_to(value: Val, most: Size) -> Index:
    return variable(minimum(maximum(value.cast("index"), 0), most), 0, most)


class _Routed(Product):
    """A row of a tile stands for the one that `row_at` gives, which is `rows` if the tile has no more."""

    taps = lhs_axis = 1
    expert: Index
    row_at: Callable[[Index], Index]

    def __init__(self, batches: int, m: int, rows: int, weight: tuple[int, ...]) -> None:
        self.batches, self.m, self.rows, (self.experts, self.channels, self.n) = batches, m, rows, weight

    def output(self, batch: Index, m: Index, n: Index) -> list[Index]:
        return [self.row_at(m), n]

    def lhs(self, kernel: Kernel, batch: Index, m: Index, tap: Index, c: Index) -> Access:
        return [clamp(self.row_at(m), 0, self.rows - 1), c], []

    def rhs(self, batch: Index, tap: Index, c: Index, n: Index) -> list[Index]:
        return [self.expert, c, n]


class _ByExpert(PanelProduct):
    kinds = ("expert_matmul",)

    @cached_property
    def product(self) -> _Routed:
        """Heuristics see a batch for each expert that is taken, with the rows that one typically gets."""
        rows, weight = self.shape[0], shape_of(self.anchor.rhs)
        each = 1 if self.anchor.links is None else ceil_div(typical(rows), weight[0])
        return _Routed(ceil_div(rows, each), each, rows, weight)

    @property
    def sizes(self) -> tuple[int, ...]:
        return 1, self.shape[0], self.product.n, 1, self.product.channels

    def is_suited(self) -> bool:
        return True

    def gains_by_tier(self) -> bool:
        return True

    def complaints(self, config: PanelConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if self.anchor.links is None and config.rows * config.group_rows > 1:
            yield "rows share a tile only through their links"

    def build(self, kernel: Kernel, config: PanelConfig) -> None:
        tiled, rows = copy.copy(self), self.shape[0]
        tiled.product = _Routed(1, rows * config.rows * config.group_rows, rows, shape_of(self.anchor.rhs))
        PanelProduct.build(tiled, kernel, config)

    def start_tile(self, kernel: Kernel, batch: Index, top: Index, height: int) -> None:
        product, row = self.product, top // height
        product.expert = _up_to(kernel.view(self.anchor.experts).load([row]), product.experts - 1)
        if height == 1:
            product.row_at = lambda m: m
            return
        links, held = kernel.view(self.anchor.links), kernel.private(height, "int32")
        kernel.exit_unless([_up_to(links.load([row, Index()]), product.rows) % height * -1])
        for place in range(height):
            held[place] = as_val(row, "int32")
            following = links.load([clamp(row, 0, product.rows - 1), Index() + 1])
            row = _up_to(select(as_val(row) < product.rows, following, as_val(row, "int32")), product.rows)
        product.row_at = lambda m: once((held, m.key), lambda: _up_to(held[m % height], product.rows))


class PackedExperts(_ByExpert, PackedProduct):
    name = "experts-packed"


class RoundedExperts(_ByExpert, RoundedProduct):
    name = "experts-rounded"


class FloatExperts(_ByExpert, FloatMatvec):
    """On a CPU the weight lies in panels of one vector, whatever the tile, so that all tiers share it."""

    name = "experts"

    def applies(self) -> bool:
        return True

    @cached_property
    def weight_bits(self) -> int:
        return 32 if self.dispatch.argument_of(self.anchor.rhs) is None else super().weight_bits

    @cached_property
    def is_along_sum(self) -> bool:
        return not self.on_cpu and super().is_along_sum

    def packing(self, config: PanelConfig) -> dict[int, Layout]:
        return self.panels(config.vector) if self.on_cpu else super().packing(config)

    def lanes(self) -> list[int]:
        return [max(self.narrowest, self.widest)] if self.on_cpu else super().lanes()

    def cpu_tile(self) -> tuple[int, int]:
        return 6, min(ceil_div(self.product.n, self.lanes()[0]), 4 if self.widest == 16 else 2)
