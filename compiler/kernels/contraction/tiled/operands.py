"""How the operands of a tiled product get from their tensors to local memory, and whether a matrix unit can take them.

For a unit, an operand that is computed as it is read is rounded to f16, as if it were stored. NVIDIA's units
take any number of channels: the sum pads them to whole vectors, which are copied in the pieces that stay aligned.
A first operand whose channels are no neighbours in memory, such as a transposed one, is gathered through registers.
"""

import math
from dataclasses import replace
from functools import cached_property, partial

from texelc.compiler.builder.control import clamp
from texelc.compiler.builder.index import Index, lane, within
from texelc.compiler.builder.rounding import aligned
from texelc.compiler.ir.geometry import weight_axes
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Contraction, packable_weight
from texelc.compiler.kernels.contraction.tiled.shapes import Halo, Operands, Place, TiledConfig
from texelc.compiler.kernels.tiles.fragments import column_of
from texelc.compiler.kernels.tiles.local import VECTOR, LocalTile
from texelc.compiler.kernels.tiles.streams import Stream
from texelc.compiler.kernels.tiles.units import HALVES, TERMS, MatrixUnit
from texelc.compiler.kernels.views.view import Access
from texelc.dialects import mem
from texelc.dialects.types import dtype_of, shape_of
from texelc.runtime.sizes.dim import is_open, upper

_PAIR = 2


class Feeding:
    """It feeds one product to a matrix unit, or without one, to plain lanes."""

    def __init__(self, schedule: Contraction, unit: MatrixUnit | None, halo: Halo | None = None) -> None:
        self._schedule, self._unit, self._dispatch, self._halo = schedule, unit, schedule.dispatch, halo
        self._lhs, self._rhs = schedule.factors
        self._is_packed = packable_weight(self._dispatch) is not None
        self._sum_axis, self._column_axis = weight_axes(schedule.anchor)[0][-1], weight_axes(schedule.anchor)[1]

    @cached_property
    def _rhs_lies_along_sum(self) -> bool:
        return self._dispatch.is_contiguous(self._rhs, self._sum_axis)

    @cached_property
    def _lhs_lies_along_rows(self) -> bool:
        channel_axis = self._schedule.product.lhs_axis
        row_axis = max(axis for axis in range(len(shape_of(self._lhs))) if axis != channel_axis)
        return not self._schedule.lhs_is_contiguous and self._dispatch.is_contiguous(self._lhs, row_axis)

    def _lies_in_vectors(self, operand: int) -> bool:
        """Tells whether an operand lies in a buffer of floats, in whole vectors, or can be packed so."""
        product = self._schedule.product
        value, axis = (self._rhs, self._column_axis) if operand else (self._lhs, product.lhs_axis)
        memory = self._dispatch.moved_from(value)
        if memory is None or dtype_of(memory) != "float32" or mem.layout_of(memory).is_texture:
            return False
        size = shape_of(value)[axis] if operand else product.channels
        return size % VECTOR == 0 and bool((operand and self._is_packed) or self._dispatch.is_contiguous(value, axis))

    @property
    def terms(self) -> int:
        """The length of the sum, in the terms that a config counts."""
        schedule = self._schedule
        terms = self._channels * (1 if self._halo else schedule.product.taps)
        return terms * (2 if schedule.in_words and self._unit is not None else 1)

    @cached_property
    def _takes_pieces(self) -> bool:
        schedule = self._schedule
        can_copy = self._unit is not None and schedule.target.has("ptx_async_copy")
        return can_copy and not schedule.in_words and self._dispatch.norm is None

    def _piece(self, length: int) -> int:
        """Returns the halves in one copy from a row of this length. An odd one goes through registers, in pairs."""
        if not self._takes_pieces or is_open(length):
            return HALVES
        return max(_PAIR, math.gcd(length, HALVES))

    @property
    def is_padded(self) -> bool:
        return self._piece(self._schedule.product.channels) < HALVES

    @property
    def _channels(self) -> int:
        channels = self._schedule.product.channels
        return aligned(channels, HALVES) if self.is_padded else channels

    @property
    def _rhs_by_terms(self) -> bool:
        return self._unit is None or not (self._rhs_lies_along_sum or self._is_packed)

    @cached_property
    def unit(self) -> MatrixUnit | None:
        """Where rows of results are not aligned, a work-item stores fewer columns at once, and not one by one."""
        schedule, unit = self._schedule, self._unit
        if unit is None or not self._takes_pieces or schedule.output_layout.is_texture:
            return unit
        stored = self._piece(schedule.product.n)
        return unit if stored >= HALVES else replace(unit, stored=_PAIR if self._rhs_by_terms else stored)

    @property
    def pieces(self) -> tuple[int, int]:
        """The halves in one copy of each operand."""
        product = self._schedule.product
        rhs = HALVES if self._is_packed else self._piece(product.n if self._rhs_by_terms else product.channels)
        return self._piece(product.channels), rhs

    def weight_access(self, batch: Index, tap: Index, c: Index, n: Index) -> Access:
        """A packed weight has zeros in its padding."""
        product = self._schedule.product
        channels = self._channels if self._is_packed else product.channels
        return product.rhs(batch, tap, c, n), within([tap, c], [product.taps, channels])

    def _split(self, k: Index) -> tuple[Index, Index]:
        """Returns the tap and the channel at one position of the sum."""
        return (Index(), k) if self._schedule.product.taps == 1 else (k // self._channels, k % self._channels)

    @cached_property
    def operands(self) -> Operands:
        schedule, is_plain = self._schedule, self._unit is None
        can_copy = schedule.target.has("ptx_async_copy")
        is_odd = self.is_padded and schedule.product.channels % _PAIR > 0
        is_gathered = not is_plain and not schedule.lhs_is_contiguous
        return Operands(
            can_copy=can_copy and all(map(self._lies_in_vectors, (0, 1))) if is_plain else can_copy,
            computes_lhs=self._dispatch.moved_from(self._lhs) is None or is_odd or is_gathered,
            rhs_by_terms=self._rhs_by_terms,
            halo=self._halo,
            copies=(HALVES // self.pieces[0], HALVES // self.pieces[1]),
        )

    def is_narrow(self) -> bool:
        """Tells whether a user would expect a matrix unit to take it."""
        return self._schedule.in_words or any(map(self._dispatch.is_in_halves, (self._lhs, self._rhs)))

    def obstacle(self) -> str | None:
        """Returns why a matrix unit cannot take it."""
        schedule, product, by_terms = self._schedule, self._schedule.product, self.operands.rhs_by_terms
        if schedule.in_words:
            is_whole = product.channels % VECTOR == 0 and schedule.lhs_is_contiguous and not by_terms
            return None if is_whole else "its input channels do not lie in runs of 16 bytes"
        if not self._dispatch.is_in_halves(self._rhs) or not self._dispatch.is_in_halves(self._lhs):
            return "an operand is not stored in fp16"
        if self._channels % HALVES:
            return f"its {product.channels} input channels are no multiple of {HALVES}"
        if not schedule.lhs_is_contiguous and (product.taps > 1 or upper(product.channels) < TERMS):
            return "its input channels are not neighbours in memory"
        length, kind = (product.n, "columns") if by_terms else (product.channels, "channels")
        if not self._is_packed and length % self.pieces[1]:
            return f"its second operand is no constant, and its {length} {kind} are no multiple of {self.pieces[1]}"
        return None

    def streams(
        self, kernel: Kernel, config: TiledConfig, place: Place, lhs: LocalTile, rhs: LocalTile
    ) -> list[Stream]:
        """Each is copied along the axis on which its operand is contiguous."""
        schedule, product, unit, (m, n, k) = self._schedule, self._schedule.product, self.unit, config.tile
        in_words = unit is not None and schedule.in_words
        k //= 2 if in_words else 1
        is_copied = config.asynchronous and not (unit and self.operands.computes_lhs)

        def lhs_access(step: Index, row: Index, term: Index) -> Access:
            """A load from past the last row needs no branch if it is moved onto that row."""
            row = place.top + row if is_copied else clamp(place.top + row, 0, product.m - 1)
            return schedule.lhs_access(kernel, place.batch, row, *self._split(step * k + term))

        def by_terms(step: Index, term: Index, column: Index) -> Access:
            return self.weight_access(place.batch, *self._split(step * k + term), place.left + column)

        def rhs_offset(term: Index, column: Index) -> Index:
            return rhs.offset(column, term)

        first, second = schedule.operand(kernel, 0), schedule.operand(kernel, 1)
        if unit is None:
            along_sum = VECTOR if product.channels % VECTOR == 0 else 1
            left = Stream(first, m, k, along_sum if schedule.lhs_is_contiguous else 1, lhs_access, lhs.offset)
            right = Stream(
                second, k, n, VECTOR if self._is_packed or product.n % VECTOR == 0 else 1, by_terms, rhs_offset
            )
            return [
                left if schedule.lhs_is_contiguous or product.taps > 1 else left.transposed(1),
                right.transposed(along_sum) if self._rhs_lies_along_sum else right,
            ]

        def by_lines(step: Index, line: Index, term: Index) -> Access:
            return by_terms(step, term, column_of(unit, line))

        if in_words:
            return [
                Stream(view, lines, k, VECTOR, access, partial(_word_offset, tile), panel=tile.panel)
                for view, lines, access, tile in ((first, m, lhs_access, lhs), (second, n, by_lines, rhs))
            ]
        left = Stream(first, m, k, self.pieces[0], lhs_access, lhs.offset, True, lhs.panel, self._lhs_lies_along_rows)
        if rhs.by_terms:
            return [left, Stream(second, k, n, self.pieces[1], by_terms, rhs_offset, True, rhs.panel)]
        return [left, Stream(second, n, k, self.pieces[1], by_lines, rhs.offset, True, rhs.panel)]


def _word_offset(tile: LocalTile, line: Index, words: Index) -> Index:
    """A word of four bytes takes the place of two halves."""
    return tile.offset(line, words.at_lane(0) * 2) + lane(VECTOR)
