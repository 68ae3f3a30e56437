"""Products with a quantised weight that may round their input to 8 bits, on a CPU that multiplies bytes quickly.

A work-item rounds its rows as it copies them, with a scale for each 32 terms. A block's products are then summed
exactly in integers, and its sum is multiplied by the two scales.
"""

import functools
import operator
from collections.abc import Iterator
from dataclasses import dataclass

from texelc.compiler.builder.control import repeat
from texelc.compiler.builder.index import Index, lane
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.values import Val, across_lanes, constant, create, join, maximum, multiply_add
from texelc.compiler.kernels.base.dots import dot_bytes
from texelc.compiler.kernels.contraction.matvec import PackedProduct
from texelc.compiler.kernels.contraction.panel_tile import STAGED_ELEMENTS, PanelConfig, PanelTile, Step
from texelc.compiler.kernels.views.packed import WORD
from texelc.compiler.kernels.views.storage import Stored, prefetch
from texelc.dialects import nn
from texelc.dialects.typical import typical

TERMS = 32
"""So many consecutive terms of the input share a scale."""
_WORDS = TERMS // 4
_LANES = TERMS // 2
_BYTES_AHEAD = 4096
_ROUNDER = 1.5 * 2**23
"""A small float plus this has its nearest integer in its low bits."""
_LEAST_MAGNITUDE = 0x04000000
"""These are the bits of 2⁻¹¹⁹. With a smaller magnitude, the inverse of a block's scale could overflow."""


def _bits(value: Val, dtype: str) -> Val:
    return create("arith.bitcast", dtype, value.lanes, [value])


def _in_eights(name: str, *operands: Val) -> Val:
    """Applies an op that takes vectors of eight words."""
    firsts = range(0, operands[0].lanes, 8)
    return join([create(name, "int32", 8, [each.part(first, 8) for each in operands]) for first in firsts])


def _in_words(halves: list[Val], code_bits: int) -> Val:
    """Packs the low bytes of a block's terms. The two words that meet a word of nibbles hold its even and odd terms."""
    firsts, step = (range(0, TERMS, 4), 1) if code_bits == 8 else ([n // 2 * 8 + n % 2 for n in range(_WORDS)], 2)
    parts = (halves[0].picked(halves[1], [first + step * byte for first in firsts]) for byte in range(4))
    return functools.reduce(operator.or_, ((part & 255) << 8 * byte for byte, part in enumerate(parts)))


@dataclass(frozen=True)
class RoundedStep(Step):
    """This is one block of terms. Its `inputs` are words of four codes."""

    scales: list[Val]
    sums: list[Val]
    """Each row has a scale, and a sum of its codes."""
    offsets: list[Val]
    """Each row has what the weight's constant zero point adds to its products."""


class RoundedTile(PanelTile):
    schedule: "RoundedProduct"

    def stage(self, item: Index, is_needed: bool) -> None:
        rows, count = self.config.rows, self.config.rows * self._steps
        self._codes, self._sums = self.kernel.private(count * _WORDS, "int32"), self.kernel.private(2 * count, "int32")
        self._scales = self.kernel.private(count, "float32")

        def round_block(row: Index, block: Index) -> None:
            halves = [self._load(row, Index(), block * TERMS + first, _LANES).cast("float32") for first in (0, _LANES)]
            # As integers, the magnitudes are in the same order, and NaN is the greatest.
            largest = across_lanes(maximum, maximum(*(_bits(half, "int32") & 0x7FFFFFFF for half in halves)))
            magnitude = _bits(maximum(largest, _LEAST_MAGNITUDE), "float32")
            inverse = 127 / magnitude
            raised = [_bits(half * inverse + _ROUNDER, "int32") for half in halves]
            total = across_lanes(operator.add, ((raised[0] + raised[1]) << 16) >> 16)
            place = block * rows + row
            self._codes[place * _WORDS + lane(_WORDS)] = _in_words(raised, self.schedule.weight_bits)
            self._sums[place * 2], self._sums[place * 2 + 1] = total, total * -self.schedule.excess
            self._scales[place] = magnitude * (1 / 127)

        def round_row(row: Index) -> None:
            self._normalise(row, item)
            repeat(self._steps, lambda block: round_block(row, block), unroll=1)

        repeat(rows, round_row, unroll=1)

    def _step(self, columns: list[Index], tap: Index, number: Index) -> RoundedStep:
        places = [number * self.config.rows + row for row in range(self.config.rows)]
        return RoundedStep(
            self.kernel,
            self.config,
            super()._step(columns, tap, number).weights,
            lambda row, word: self._codes[places[row] * _WORDS + word],
            [self._scales[place] for place in places],
            *([self._sums[place * 2 + which] for place in places] for which in (0, 1)),
        )


class RoundedProduct(PackedProduct):
    name = "rounded"
    is_inexact = True
    Tile = RoundedTile
    cached_weights = 1 << 20
    tasks_per_core = 2

    def applies(self) -> bool:
        if not (self.on_cpu and super().applies() and self._weight.rounds_input) or isinstance(self.anchor, nn.ConvOp):
            return False
        fits_pairs = self.weight_bits == 4 and self.weight_layout.block >= 8
        has_dot = self.target.has("x86_vnni") or (self.target.has("x86_avx2") and fits_pairs)
        is_in_blocks = self._block is None or self._block % TERMS == 0
        return has_dot and is_in_blocks and self.product.channels >= TERMS and self._most_rows > 0

    @property
    def excess(self) -> int:
        """A code that is read as unsigned is so much greater than the weight, apart from any zero point of its own."""
        return self._weight.zero + (self._weight.signed << self.weight_bits - 1)

    @property
    def _most_rows(self) -> int:
        return STAGED_ELEMENTS // (ceil_div(self.product.channels, TERMS) * (_WORDS + 3))

    def depth(self, config: PanelConfig) -> int:
        return TERMS

    def cpu_tile(self) -> tuple[int, int]:
        rows, columns = (2, 1) if typical(self.product.m) <= 2 else (6, 2) if self.widest == 16 else (8, 1)
        return min(rows, self._most_rows), min(columns, ceil_div(self.product.n, self.weight_layout.block))

    def staged_elements(self, config: PanelConfig) -> int:
        return config.rows * ceil_div(self.product.channels, TERMS) * (_WORDS + 3)

    def complaints(self, config: PanelConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if config.rows > self._most_rows:
            yield "its rows take too much memory"

    def _bytes(self, step: Step, word: int) -> list[Val]:
        """Returns, for each vector of the tile, the four unsigned codes that meet one word of the input."""
        per_word = WORD // self.weight_bits
        words = [self._view(step).unsigned_word(at) for at in step.weights(word * 4 // per_word * per_word)]
        return words if per_word == 4 else [each >> word % 2 * 4 & 0x0F0F0F0F for each in words]

    def _read_ahead(self, step: Step) -> None:
        """A tile of one vector reads the codes as one stream through all its panels, and the scales as another."""
        vector, scales = step.config.vector, self._weight.scales
        self._prefetch(step, terms := _BYTES_AHEAD * 8 // (vector * self.weight_bits))
        if self._block and scales and isinstance(view := step.kernel.view(scales.value), Stored):
            at = [
                index.at_lane(0) // block for index, block in zip(step.weights(0)[0], self._weight.blocks, strict=True)
            ]
            prefetch(view, view.offset(at) + terms // self._block * vector)

    def _block_sums(self, step: RoundedStep) -> list[list[Val]]:
        """Returns the sums of the products of codes, row by row. With AVX2, halves of 16 bits hold a block's sums."""
        config, in_pairs = step.config, not self.target.has("x86_vnni")
        dot = functools.partial(_in_eights, "ocl.dot_pairs") if in_pairs else functools.partial(dot_bytes, self.target)
        offsets = [offset.spread(config.vector) for offset in step.offsets]
        sums = [[constant(0, "int32", config.vector) if in_pairs else offset] * config.columns for offset in offsets]
        for word in range(_WORDS):
            codes = self._bytes(step, word)
            for row in range(config.rows):
                inputs = step.inputs(row, word).spread(config.vector)
                sums[row] = [dot(each, inputs, total) for each, total in zip(codes, sums[row], strict=True)]
        if not in_pairs:
            return sums
        return [[_in_eights("ocl.add_halves", each) + offsets[row] for each in own] for row, own in enumerate(sums)]

    def add_step(self, step: RoundedStep, totals: list[Val]) -> list[Val]:  # type: ignore[override]
        view, config = self._view(step), step.config
        if config.rows <= 2 and self.target.has("prefetch"):
            self._read_ahead(step)
        sums = self._block_sums(step)
        parameters = [(view.scale(at), view.zero_point(at)) for at in step.weights(0)]
        results: list[Val] = []
        for row in range(config.rows):
            for part, (scale, zero) in zip(sums[row], parameters, strict=True):
                part = part.cast("float32")
                part = part if zero is None else multiply_add(zero, -step.sums[row].cast("float32"), part)
                both = step.scales[row] if scale is None else scale * step.scales[row]
                results.append(multiply_add(part, both, totals[len(results)]))
        return results

    def finish(self, step: Step, totals: list[Val]) -> list[Val]:
        return totals
