"""Pools and depthwise convolutions. A work-item computes a patch of pixels for one vector of channels.

Neighbouring pixels share the loads of their overlapping windows.
"""

import itertools
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from texelc.compiler.builder.control import branch, repeat
from texelc.compiler.builder.index import Index, Indexish, as_index, common_bounds, lane, unflatten, within
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.summation import HALF_TERMS, Summation
from texelc.compiler.builder.values import Val, constant, maximum, multiply_add
from texelc.compiler.ir.geometry import Geometry, channels_last, is_depthwise, weight_axes
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.schedule import Schedule
from texelc.compiler.kernels.contraction.common import packable_weight
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.layout import Layout
from texelc.dialects.types import bits, dtype_of, is_float, shape_of
from texelc.runtime.sizes.dim import upper

UNROLLED_TAPS = 25
UNROLLED_ROW = 7
_PATCHES = ((2, 4), 16), ((2, 2), 4), ((1, 2), 2), ((1, 1), 0)
"""A GPU takes each of these once it has so many times the work that fills it."""


@dataclass(frozen=True)
class WindowConfig:
    vector: int = 1
    rows: int = 1
    columns: int = 1
    items: int = 1
    all_channels: bool = False
    """Whether a work-item loops over the channels of its patch."""


class Window(Schedule[WindowConfig]):
    name = "window"
    Config = WindowConfig
    kinds = ("conv", "pool")

    def applies(self) -> bool:
        return isinstance(self.anchor, nn.PoolOp) or is_depthwise(self.anchor)

    @cached_property
    def geometry(self) -> Geometry:
        return Geometry.of(self.anchor)

    @cached_property
    def _along_width(self) -> bool:
        """Whether vectors lie along the last axis, as between two NCHW ports, and not along the channels."""
        last = len(self.shape) - 1
        is_planar = self.stored_axis() == last > 1 and not self.output_layout.is_texture and not self.dispatch.stripe
        return (
            is_planar
            and upper(self.shape[last]) >= self.widest
            and self.dispatch.is_contiguous(self.anchor.input, last)
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        return (*self.shape, *self.geometry.kernel, *self.geometry.strides)

    @property
    def flops(self) -> int:
        return 2 * math.prod(self.shape) * math.prod(self.geometry.kernel)

    def choices(self) -> Mapping[str, Sequence[int]]:
        height, width = map(upper, (1, 1, *self.shape[2:])[-2:])
        return {
            "vector": self.vectors(),
            "rows": [rows for rows in (1, 2, 4) if rows <= height],
            "columns": [columns for columns in (1, 2, 3, 4, 7, 8) if columns <= (1 if self._along_width else width)],
            "items": self.work_groups(),
            "all_channels": [False, True] if self.on_cpu and not self._along_width else [False],
        }

    def complaints(self, config: WindowConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if config.rows * config.columns > 16:
            yield "the patch needs too many registers"

    def registers(self, config: WindowConfig) -> int:
        return (2 * config.rows * config.columns + 4 + config.rows * self._rolls_rows * config.columns) * config.vector

    def is_risky(self, config: WindowConfig) -> bool:
        return self.exceeds_registers(config)

    @property
    def _rolls_rows(self) -> bool:
        return not self.on_cpu and self.target.unit.is_small

    def default(self) -> WindowConfig:
        vector, choices = self.vector_for(self.shape[1]), self.choices()
        if self._along_width:
            return WindowConfig(self.vector_for(self.shape[-1]), choices["rows"][:2][-1], 1, self.default_work_group())
        vectors = math.prod(self.shape) // vector
        if self.on_cpu:
            columns = min(choices["columns"], key=lambda n: ceil_div(self.shape[-1], n) * (n + 2))
            many_patches = math.prod(self.shape) // self.shape[1] // columns >= 4 * self.target.compute_units
            return WindowConfig(vector, 1, columns, all_channels=many_patches)
        if self._suits_pairs():
            return self._in_pairs()
        spare = vectors // (self.target.compute_units * 512)
        patches = [patch for patch, least in _PATCHES if spare >= least]
        configs = (
            WindowConfig(
                vector,
                min(rows, choices["rows"][-1]),
                max(n for n in choices["columns"] if n <= columns and n != 3),
                self.default_work_group(),
            )
            for rows, columns in patches
        )
        return next(
            config for config in configs if config.columns * config.rows == 1 or not self.exceeds_registers(config)
        )

    def _suits_pairs(self) -> bool:
        is_in_halves = isinstance(self.anchor, nn.ConvOp) and dtype_of(self.dispatch.output) == "float16"
        has_room = 2 in self.choices()["rows"] and 4 in self.choices()["columns"]
        return self.target.kind == "desktop" and is_in_halves and has_room and 2 in self.vectors()

    def _in_pairs(self) -> WindowConfig:
        """Two halves fill a desktop GPU's word, and the registers that this saves go to a larger patch."""
        if math.prod(self.shape) < 10 * 512 * self.target.compute_units:
            patch = 1, 2
        else:
            patch = (1, 7) if self.geometry.kernel[-1] >= 5 and self.shape[-1] % 7 == 0 else (2, 4)
        return WindowConfig(2, *patch, self.default_work_group())

    def packing(self, config: WindowConfig) -> dict[int, Layout]:
        number = packable_weight(self.dispatch)
        if number is None:
            return {}
        order, axis = weight_axes(self.anchor)
        return {number: Layout(order=channels_last(order, axis), axis=axis, block=config.vector)}

    def build(self, kernel: Kernel, config: WindowConfig) -> None:
        batch, channels, *spatial = self.shape
        patch = [*[1] * len(spatial), config.rows, config.columns][2:]
        lanes = [1] * len(self.shape)
        lanes[-1 if self._along_width else 1] = config.vector
        steps = [count * width for count, width in zip(patch, lanes[2:], strict=True)]
        vectors = ceil_div(channels, lanes[1])
        inner = vectors if config.all_channels else 1
        grid = [batch, *map(ceil_div, spatial, steps)]
        grid.insert(1 if self._along_width else len(grid), vectors // inner)
        with kernel.each(math.prod(grid), config.items) as work:
            image, *cell = unflatten(work, grid)
            block = cell.pop(0 if self._along_width else -1)
            corner = [index * step + lane(width) for index, step, width in zip(cell, steps, lanes[2:], strict=True)]
            kernel.exit_past_stripe(kernel.place([image, Index(), *corner]))

            def compute(turn: Index) -> None:
                channel = (block + turn) * lanes[1] + lane(lanes[1])
                offsets = itertools.product(*map(range, patch))
                pixels = [kernel.place([image, channel, *map(operator.add, corner, offset)]) for offset in offsets]
                for coords, total in zip(pixels, self.totals(kernel, pixels, config.vector), strict=True):
                    kernel.store(coords, total)

            repeat(inner, compute)

    @property
    def padding(self) -> float:
        """Gives the number that the input counts as outside its shape."""
        lowest = -math.inf if is_float(self.dtype) else -(1 << bits(dtype_of(self.anchor.input)) - 1)
        return lowest if get(self.anchor, "kind") == "max" else 0

    def totals(self, kernel: Kernel, pixels: list[list[Index]], lanes: int) -> list[Val]:
        """Computes a patch, given the placed coordinates of its vectors."""
        source, taps = kernel.view(self.anchor.input), self.geometry.kernel
        is_max, identity = get(self.anchor, "kind") == "max", self.padding
        dtype = "float16" if self.multiplies_halves and math.prod(taps) <= HALF_TERMS else self.dtype
        source = source.in_halves if dtype == "float16" else source
        image, channel = pixels[0][:2]
        per_group = shape_of(self.anchor.weight)[1] if isinstance(self.anchor, nn.ConvOp) else 1

        def reads(tap: Sequence[Indexish]) -> list[tuple[list[Index], list[Index]]]:
            places = [self.geometry.source(pixel[2:], tap) for pixel in pixels]
            inside = ([] if source.has_halo else within(place, source.shape[2:]) for place in places)
            return [
                ([image, channel // per_group, *place], bounds) for place, bounds in zip(places, inside, strict=True)
            ]

        def add_tap(tap: Sequence[Indexish], totals: list[Val]) -> list[Val]:
            values = [source.masked(coords, bounds, identity).cast(dtype) for coords, bounds in reads(tap)]
            if isinstance(self.anchor, nn.PoolOp):
                return [maximum(t, value) if is_max else t + value for t, value in zip(totals, values, strict=True)]
            at = [channel // per_group, channel % per_group, Index(), *map(as_index, tap)]
            weights = kernel.view(self.anchor.weight)
            weight = (weights.in_halves if dtype == "float16" else weights).load(at).cast(dtype)
            return [multiply_add(value, weight, total) for total, value in zip(totals, values, strict=True)]

        def add_row(leading: Sequence[Indexish], totals: list[Val]) -> list[Val]:
            row = [[*leading, last] for last in range(taps[-1])]

            def add_all() -> list[Val]:
                result = totals
                for tap in row:
                    result = add_tap(tap, result)
                return result

            # A GPU is better off issuing all loads at once, each under its own predicate.
            shared = common_bounds(bounds for tap in row for _, bounds in reads(tap)) if self.on_cpu else []
            return branch(shared, totals, add_all)

        totals = [constant(identity, dtype, lanes)] * len(pixels)
        fold, unroll = Summation(is_float(dtype) and not is_max).fold, int(self._rolls_rows)
        if not taps or taps[-1] > (3 if self._rolls_rows else UNROLLED_ROW):
            totals = fold(math.prod(taps), totals, lambda tap, sums: add_tap(unflatten(tap, taps), sums), unroll)
        elif math.prod(taps) > UNROLLED_TAPS or self._rolls_rows:
            rows = math.prod(taps[:-1])
            totals = fold(rows, totals, lambda row, sums: add_row(unflatten(row, taps[:-1]), sums), unroll, taps[-1])
        else:
            for leading in itertools.product(*map(range, taps[:-1])):
                totals = add_row(leading, totals)
        if dtype == "float16":
            kernel.status.note_sums(totals)
        return [total.cast(self.dtype) for total in totals]
