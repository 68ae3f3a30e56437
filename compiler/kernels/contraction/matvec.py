"""Products that are bound by the reading of their weight, and products with quantised weights.

Each load of the weight is as wide as the device allows, and its codes are unpacked in registers, once for all the rows
of a tile. With a row or two, as when a language model decodes, a block's scale is applied once, to the block's sum.
"""

from collections.abc import Sequence
from functools import cached_property
from math import gcd

from texelc.compiler.builder.index import Index, lane
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.summation import HALF_TERMS
from texelc.compiler.builder.values import Val, create, multiply_add
from texelc.compiler.ir.geometry import weight_axes
from texelc.compiler.ir.quantized import Quantized
from texelc.compiler.kernels.contraction.common import packable_weight
from texelc.compiler.kernels.contraction.panel_tile import PanelConfig, Step
from texelc.compiler.kernels.contraction.panels import PanelProduct
from texelc.compiler.kernels.tiles.units import units_of
from texelc.compiler.kernels.views.packed import WORD, Dequantize, Packed
from texelc.compiler.kernels.views.storage import Stored, prefetch
from texelc.dialects import mem, nn
from texelc.dialects.layout import TEXEL, Layout
from texelc.dialects.types import bits, dtype_of
from texelc.dialects.typical import typical

LOAD_BITS = 128
EARLY_WORDS = 32
FEW_ROWS = 4
"""With more rows than this, the other schedules suit a float weight better."""
LEAST_TERMS = 128
DESKTOP_ROWS = 16
"""With more rows than this, a desktop GPU does better to unpack a quantised weight into local memory."""


def _accumulate(step: Step, channel: int, weights: Sequence[Val], totals: Sequence[Val | None]) -> list[Val]:
    """Adds the products of one channel to the tile. A total of None is zero."""
    inputs = (step.inputs(row, channel).cast(weights[0].dtype) for row in range(step.config.rows))
    pairs = zip(((x, weight) for x in inputs for weight in weights), totals, strict=True)
    return [x * weight if total is None else multiply_add(x, weight, total) for (x, weight), total in pairs]


class FloatMatvec(PanelProduct):
    """For a GPU and a float weight, which lies as the schedules for many rows want it, so that all plans share it."""

    name = "matvec"

    def applies(self) -> bool:
        if self.on_cpu or not isinstance(self.anchor, nn.MatmulOp) or dtype_of(self.dispatch.computed)[0] != "f":
            return False
        number = self.dispatch.reads.get(self.anchor.rhs)
        has_few_rows = self.computes_input or typical(self.product.m) <= 2 * FEW_ROWS
        return self.dtype == "float32" and number in self.dispatch.constants and has_few_rows

    def is_suited(self) -> bool:
        if self.dispatch.norm is not None:
            return self.product.m <= FEW_ROWS
        return self.computes_input or (self.product.m <= FEW_ROWS and self.product.k >= LEAST_TERMS)

    @cached_property
    def weight_bits(self) -> int:
        return bits(dtype_of(self.dispatch.arguments[self.dispatch.reads[self.anchor.rhs]]))

    @cached_property
    def is_along_sum(self) -> bool:
        """Matrix units want halves with the sum along their rows."""
        is_packable = packable_weight(self.dispatch) is not None
        return is_packable and bool(units_of(self.target)) and self.weight_bits == 16 and self.product.k % 8 == 0

    def packing(self, config: PanelConfig) -> dict[int, Layout]:
        if self.is_along_sum:
            return {self.dispatch.reads[self.anchor.rhs]: self.layout_for_units}
        return self.plain_rows(8)

    def lanes(self) -> list[int]:
        if self.is_along_sum:
            return [self.narrowest]
        is_wide = packable_weight(self.dispatch) is not None and self.weight_bits == 16 and typical(self.product.m) <= 2
        return [2 * TEXEL, TEXEL] if is_wide else [TEXEL]

    def depth(self, config: PanelConfig) -> int:
        return LOAD_BITS // self.weight_bits if self.is_along_sum else TEXEL

    def early_steps(self, config: PanelConfig) -> int:
        is_plain = self.is_along_sum and config.vector == 1 and config.split > 1 and self.target.kind == "desktop"
        return EARLY_WORDS // (config.columns * LOAD_BITS // WORD) if is_plain else 0

    def _runs(self, step: Step) -> list[list[Index]]:
        """Returns the coordinates of each column's terms in a step."""
        return [[*at[:-2], at[-2] + lane(self.depth(step.config)), at[-1]] for at in step.weights(0)]

    def fetch(self, step: Step) -> list[Val | None]:
        """Halves stay in their words, which take fewer registers, and whose loads nothing waits for yet."""
        view, runs = step.kernel.view(self.anchor.rhs), self._runs(step)
        if isinstance(view, Stored) and self.early_steps(step.config):
            return [view.words(at) for at in runs]
        return [None] * len(runs)

    def add_step(self, step: Step, totals: list[Val]) -> list[Val]:
        view, depth, runs = step.kernel.view(self.anchor.rhs), self.depth(step.config), []
        if self.is_along_sum and step.config.vector == 1:
            for at, words in zip(self._runs(step), self.fetch(step), strict=True):
                runs.append(view.load(at) if words is None else create("ocl.unpack_halves", "float32", depth, [words]))
        for channel in range(depth):
            weights = [run[channel] for run in runs] or [view.load(at) for at in step.weights(channel)]
            totals = _accumulate(step, channel, weights, totals)
        return totals


class PackedProduct(PanelProduct):
    """For a float input and a quantised weight."""

    name = "packed"

    @cached_property
    def _weight(self) -> Quantized:
        return Quantized.of(self.anchor.operands[1])  # type: ignore[return-value]

    def applies(self) -> bool:
        if not super().applies() or self.dtype != "float32" or self._weight is None:
            return False
        return self.weight_layout.run > 1 and self.weight_layout.block > 1

    def is_suited(self) -> bool:
        return self.computes_input or self.target.kind != "desktop" or self.product.m <= DESKTOP_ROWS

    @cached_property
    def weight_layout(self) -> Layout:
        memory = self.dispatch.argument_of(self._weight.codes.value)
        return Layout() if memory is None else mem.layout_of(memory)

    @property
    def weight_bits(self) -> int:
        return bits(self._weight.codes.dtype)

    def lanes(self) -> list[int]:
        return [self.weight_layout.block] if self.on_cpu else [TEXEL, 2, 1][: 1 if self.narrowest > 1 else 3]

    def cpu_tile(self) -> tuple[int, int]:
        vectors = ceil_div(self.product.n, self.weight_layout.block)
        if typical(self.product.m) <= 2:
            return 2, min(vectors, 4 if self.widest == 16 else 2)
        if typical(self.product.m) <= 5:
            return 5, min(vectors, 2)
        return 16 if self.widest == 16 else 12, 1  # All the rows share the unpacking of a vector.

    def depth(self, config: PanelConfig) -> int:
        """A CPU with few rows takes several words, to scale their sum once. A small GPU with more rows takes one."""
        run = self.weight_layout.run
        if not self.on_cpu and config.rows > 2 and self.target.unit.is_small:
            return WORD // self.weight_bits
        return gcd(ceil_div(self.product.channels, run) * run, 32) if self.on_cpu and config.rows <= 2 else run

    @cached_property
    def _block(self) -> int | None:
        """So many consecutive channels share their scales. It is None if the whole sum does."""
        order, outputs = weight_axes(self.anchor)
        scales = self._weight.scales
        if scales is None or all(scales.shape[axis] == 1 for axis in order[order.index(outputs) + 1 :]):
            return None
        return self._weight.blocks[order[-1]] if scales.shape[order[-1]] > 1 else 0

    def _in_halves(self, step: Step) -> bool:
        """With a row or two, the reading of the weight takes the time."""
        return self.multiplies_halves and step.config.rows > 2

    def _view(self, step: Step) -> Dequantize:
        return step.kernel.view(self.anchor.operands[1])  # type: ignore[return-value]

    def _scales(self, step: Step, channel: int) -> list[Val]:
        """Returns a scale for each total of the tile."""
        return [self._view(step).scale(at) for at in step.weights(channel)] * step.config.rows  # type: ignore[return-value]

    def add_step(self, step: Step, totals: list[Val]) -> list[Val]:
        view, depth = self._view(step), self.depth(step.config)
        if self._in_halves(step):
            return self._add_halves(step, totals)
        if self.on_cpu and step.config.rows <= 2 and self.target.has("prefetch"):
            # The next tile: the panels are too short for the processor to notice them.
            self._prefetch(step, self.product.k * step.config.columns)
        if self._block is None or step.config.rows > 2:
            read = view.centred if self._block is None else view.load
            for channel in range(depth):
                totals = _accumulate(step, channel, [read(at) for at in step.weights(channel)], totals)
            return totals
        block = gcd(self._block, depth)
        for first in range(0, depth, block):
            sums: Sequence = [None] * len(totals)
            for channel in range(first, first + block):
                sums = _accumulate(step, channel, [view.centred(at) for at in step.weights(channel)], sums)
            totals = list(map(multiply_add, sums, self._scales(step, first), totals))
        return totals

    def _prefetch(self, step: Step, terms: int) -> None:
        """Fetches the words that lie so many terms of a panel after this step's."""
        codes = step.kernel.view(self._weight.codes.value)
        if not isinstance(codes, Packed) or codes.words.layout.is_texture:
            return
        per_word, config = WORD // self.weight_bits, step.config
        for channel in range(0, self.depth(config), per_word):
            for coords in step.weights(channel):
                at = codes.word_at([index.at_lane(0) for index in coords])
                prefetch(codes.words, (codes.words.offset(at) + terms // per_word * config.vector) * (WORD // 8))

    def _add_halves(self, step: Step, totals: list[Val]) -> list[Val]:
        """Each weight is scaled and rounded once for all rows. A sum of bare codes could overflow."""
        view, depth = self._view(step), self.depth(step.config)
        for first in range(0, depth, HALF_TERMS):
            sums: Sequence = [None] * len(totals)
            for channel in range(first, min(depth, first + HALF_TERMS)):
                sums = _accumulate(step, channel, [view.in_halves.load(at) for at in step.weights(channel)], sums)
            step.kernel.status.note_sums(sums)
            totals = [total + part.cast(total.dtype) for total, part in zip(totals, sums, strict=True)]
        return totals

    def finish(self, step: Step, totals: list[Val]) -> list[Val]:
        if self._block is not None or self._weight.scales is None or self._in_halves(step):
            return totals
        return [total * scale for total, scale in zip(totals, self._scales(step, 0), strict=True)]
