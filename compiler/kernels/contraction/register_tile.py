"""The sum of one work-item of the direct schedule, and the config that shapes it."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from texelc.compiler.builder.control import branch, clamp, repeat
from texelc.compiler.builder.index import Index, Indexish, as_index, common_bounds, lane
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.summation import Body, Summation
from texelc.compiler.builder.values import Val, constant
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.contraction.common import Contraction
from texelc.compiler.kernels.views.packed import Packed
from texelc.compiler.kernels.views.storage import CACHE_LINE, Stored, prefetch
from texelc.compiler.kernels.views.words import BYTES
from texelc.dialects.types import dtype_of, itemsize
from texelc.dialects.typical import typical
from texelc.runtime.sizes.dim import is_open, upper

STAGED_CHANNELS = 256
UNROLLED_TERMS = 24
"""With so few terms in a row of taps, as in an image's first layer, unrolling it settles most padding tests."""
UNROLLED_LOADS = 96


@dataclass(frozen=True)
class DirectConfig:
    vector: int = 1
    rows: int = 1
    columns: int = 1
    """The register tile is `rows` by `columns` vectors."""
    depth: int = 1
    """Channels of the input in one load."""
    unroll: int = 1
    group_rows: int = 1
    group_columns: int = 1
    split: int = 1
    """Work-items that share one tile's sum."""
    group_batches: int = 1
    stage: bool = False
    """Copies the input rows to private memory first, so that padding, conversion and producers run on vectors."""
    rows_first: bool = False
    """Whether consecutive work-groups share their weights, rather than their input."""
    prefetch: bool = False
    """Fetches the next panel of weights into the cache while this one is in use."""


def _chunk_of(channels: int, lanes: int) -> int:
    """Returns how many channels to stage at once. It prefers a number that divides them."""
    chunks = fewest = ceil_div(channels, STAGED_CHANNELS)
    while channels % (chunks * lanes) and channels % lanes == 0 and chunks < 4 * fewest:
        chunks += 1
    return channels if chunks == 1 else ceil_div(channels, chunks * lanes) * lanes


@dataclass
class RegisterTile:
    schedule: Contraction
    kernel: Kernel
    config: DirectConfig
    batch: Index
    rows: list[Index]
    columns: list[Index]
    number: Index
    """Its place among the tiles that share its weights."""

    @property
    def _summation(self) -> Summation:
        return Summation.of_products(self.schedule.product.k, self.schedule.dtype)

    def _fold_steps(self, count: Indexish, totals: list[Val], body: Body, unroll: int) -> list[Val]:
        """Builds an innermost loop, each turn of which is one step."""
        if not self.schedule.multiplies_halves:
            return self._summation.fold(count, totals, body, unroll, self.config.depth)
        return self._summation.fold_halves(count, totals, body, unroll, self.config.depth, self.kernel.status.note_sums)

    def _zeros(self) -> list[Val]:
        return [constant(0, self.schedule.dtype, self.config.vector)] * (len(self.rows) * len(self.columns))

    def _step(self, tap: Index, c: Index, lhs: Callable[[int], Val], totals: list[Val]) -> list[Val]:
        """Adds `depth` channels from `c`, where `lhs(row)` gives those of the input."""
        totals = list(totals)
        if self.config.prefetch:
            self._prefetch(tap * self.schedule.product.channels + c)
        for channel in range(self.config.depth):
            weights = [self.schedule.load_rhs(self.kernel, self.batch, tap, c + channel, n) for n in self.columns]
            for row in range(len(self.rows)):
                value = lhs(row)[channel]
                for at, weight in enumerate(weights, row * len(weights)):
                    totals[at] = self.schedule.add_product(value, weight, totals[at])
        return totals

    def _prefetch(self, k: Index) -> None:
        """One cache line for each step. The tiles that share this panel fetch the next one between them."""
        weights = self.kernel.view(self.schedule.anchor.operands[1])
        weights, per_term = (weights.words, BYTES) if isinstance(weights, Packed) else (weights, 1)
        if isinstance(weights, Stored):
            product, width = self.schedule.product, self.config.vector * self.config.columns
            tiles = typical(self.number.most) + 1
            stride = min(CACHE_LINE // per_term // itemsize(dtype_of(weights.memory)), ceil_div(width, tiles))
            start = weights.offset(product.rhs(self.batch, Index(), Index(), self.columns[0].at_lane(0)))
            offset = start + product.k * width + (self.number * product.k + k) * stride
            prefetch(weights, offset * per_term)

    def _direct_step(self, tap: Index, step: Index, totals: list[Val]) -> list[Val]:
        c = step * self.config.depth

        def lhs(row: int) -> Val:
            return self.schedule.load_lhs(self.kernel, self.batch, self.rows[row], tap, c + lane(self.config.depth))

        return self._step(tap, c, lhs, totals)

    def split_sum(self, part: Index) -> list[Val]:
        product, config = self.schedule.product, self.config
        per_tap = ceil_div(product.channels, config.depth)

        def turn(number: Index, totals: list[Val]) -> list[Val]:
            step = number * config.split + part
            tap, step = (Index(), step) if product.taps == 1 else (step // per_tap, step % per_tap)
            return self._direct_step(tap, step, totals)

        turns = ceil_div(product.taps * per_tap, config.split)
        return self._summation.fold(turns, self._zeros(), turn, config.unroll, config.depth)

    def partial_sum(self, first: Index, count: Index, totals: list[Val]) -> list[Val]:
        """Adds `count` channels from the `first` to `totals`, for a product of one tap."""
        depth = self.config.depth

        def turn(step: Index, sums: list[Val]) -> list[Val]:
            return self._direct_step(Index(), first // depth + step, sums)

        return self._fold_steps((count + (depth - 1)) // depth, totals, turn, self.config.unroll)

    def whole_sum(self) -> list[Val]:
        product, config = self.schedule.product, self.config
        steps = ceil_div(product.channels, config.depth)

        terms, target = product.row_taps * upper(product.channels), self.schedule.target
        has_room = target.kind == "cpu" or (not target.unit.is_small and terms * len(self.rows) <= UNROLLED_LOADS)
        is_thin = has_room and not config.stage and terms <= UNROLLED_TERMS and not is_open(steps)
        run = product.row_taps if is_thin else 1

        def add_taps(number: Index, totals: list[Val]) -> list[Val]:
            taps = [number * run + offset for offset in range(run)]

            def add_channels() -> list[Val]:
                if config.stage:
                    return self._staged_channels(number, totals)
                sums, unroll = totals, steps if is_thin else config.unroll
                for tap in taps:
                    sums = self._fold_steps(steps, sums, partial(self._direct_step, tap), unroll)
                return sums

            accesses = (product.lhs(self.kernel, self.batch, row, tap, Index()) for tap in taps for row in self.rows)
            return branch(common_bounds(bounds for _, bounds in accesses), totals, add_channels)

        return self._summation.fold(product.taps // run, self._zeros(), add_taps, 1, run * product.channels)

    def _staged_channels(self, tap: Index, totals: list[Val]) -> list[Val]:
        channels = self.schedule.product.channels
        lanes = self.schedule.vector_for(channels)
        chunk = _chunk_of(upper(channels), lanes)
        vectors = ceil_div(chunk, lanes)
        pitch = (vectors | 1) * lanes  # an odd number of vectors spreads the rows over the cache's sets
        staged = self.kernel.private(len(self.rows) * pitch, self.schedule.dtype)

        def add_chunk(number: Index, carried: list[Val]) -> list[Val]:
            def copy(vector: Index) -> None:
                c = vector * lanes + lane(lanes)
                for at, row in enumerate(self.rows):
                    staged[c + at * pitch] = self.schedule.load_lhs(
                        self.kernel, self.batch, row, tap, number * chunk + c
                    )

            def step(c: Index, sums: list[Val]) -> list[Val]:
                return self._step(tap, number * chunk + c, lambda row: staged[c + row * pitch], sums)

            present = clamp(channels - number * chunk, 1, chunk) if is_open(channels) else as_index(chunk)
            repeat((present + (lanes - 1)) // lanes, copy, unroll=1)
            return self._summation.fold(present, carried, step, self.config.unroll)

        return self._summation.fold(ceil_div(channels, chunk), totals, add_chunk, 1, chunk)
