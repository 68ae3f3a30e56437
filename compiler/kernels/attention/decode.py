"""Attention for a query or two, as when a language model decodes. It is bound by the reading of keys and values.

A work-group takes one query of the heads that share their keys. For each block of keys, its work-items first score a
few keys each. Then they split into slices of the block, and the members of a slice each sum some columns of the values.
"""

import functools
import operator
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod

from texelc.compiler.builder.control import clamp, holds, repeat
from texelc.compiler.builder.index import Index, as_index, lane, unflatten, variable, within
from texelc.compiler.builder.rounding import ceil_div, power_above, powers
from texelc.compiler.builder.summation import Summation
from texelc.compiler.builder.values import Val, across_lanes, constant, larger, maximum, minimum, multiply_add, select
from texelc.compiler.ir import ops
from texelc.compiler.kernels.attention.common import Attention, exp, merge_states
from texelc.compiler.kernels.base.cooperate import all_reduce, all_reduce_elements, shares, sum_slices
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.dialects.nn_decoding import RaggedAttentionOp
from texelc.dialects.types import dtype_of
from texelc.dialects.typical import estimating
from texelc.runtime.sizes.dim import divide, divides, is_open


@dataclass(frozen=True)
class DecodeConfig:
    vector: int = 4
    heads: int = 1
    """A work-group takes so many."""
    keys: int = 4
    """A slice takes so many of each block."""
    slices: int = 1
    members: int = 1

    @property
    def block(self) -> int:
        return self.slices * self.keys


class AttentionByQuery(Attention[DecodeConfig]):
    name = "attention-decode"
    Config = DecodeConfig
    kinds = ("attention", "ragged_attention")  # type: ignore[assignment]

    @property
    def _has_open_keys(self) -> bool:
        with estimating(False):
            return is_open(self.sizes[2])

    @property
    def _is_ragged(self) -> bool:
        return isinstance(self.anchor, RaggedAttentionOp)

    def _length(self, kernel: Kernel, head: Index) -> Index:
        """Returns how many keys a head has. The heads of one work-group have equally many."""
        if not self._is_ragged:
            return as_index(self.sizes[2])
        length = kernel.view(self.anchor.lengths).load(unflatten(head, self.shape[:-2])[:1])
        return variable(maximum(minimum(length.cast("index"), self.sizes[2]), 0), 0, self.sizes[2])

    def applies(self) -> bool:
        return not is_open(*self.sizes[3:]) and self.is_valid(DecodeConfig(max(4, self.narrowest)))

    def is_suited(self) -> bool:
        return self._is_ragged or self.sizes[1] <= (3 if self.on_cpu else 4)

    @cached_property
    def _sharing(self) -> int:
        """So many neighbouring heads seem to read the same keys. Any number that divides the heads gives one result."""
        heads, _, keys, depth, _ = self.sizes
        source = self.anchor.key
        while ops.only_moves(source.owner):
            source = source.owner.operands[0]
        count, rest = divide(heads * keys * depth, ops.elements(source))
        return count if not is_open(count) and not rest and count and divides(count, heads) else 1

    @property
    def _reads_halves(self) -> bool:
        """Tells whether the keys lie in half, as they are or in the lines of a pool."""
        source = ops.origin(self.anchor.key)
        memories = map(self.dispatch.argument_of, [source, *(ops.gathered(source.owner) if self._is_ragged else ())])
        return any(each is not None and dtype_of(each) == "float16" for each in memories)

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {
            "vector": powers(max(2, self.narrowest), 16 if self.on_cpu else 8),
            "heads": [count for count in range(1, 9) if divides(count, prod(self.shape[self._is_ragged : -2]))],
            "keys": powers(2, 16),
            "slices": [1] if self.on_cpu else powers(1, 64),
            "members": [1] if self.on_cpu else powers(1, 32),
        }

    def complaints(self, config: DecodeConfig) -> Iterator[str]:
        yield from super().complaints(config)
        if config.heads * self._columns(config) > 128:
            yield "it needs too many registers"

    def _columns(self, config: DecodeConfig) -> int:
        """Returns how many vectors of each result a member sums."""
        return ceil_div(self.sizes[4], config.vector * config.members)

    def work_group(self, config: DecodeConfig) -> int:
        return config.slices * config.members

    def local_elements(self, config: DecodeConfig) -> int:
        if self.work_group(config) == 1:
            return 0
        queries = ceil_div(self.sizes[3], config.vector) * config.vector
        results = self.work_group(config) * self._columns(config) * config.vector
        exchanged = 2 * all_reduce_elements(config.members, config.slices, 1)
        return config.heads * (queries + config.block + results + exchanged)

    def registers(self, config: DecodeConfig) -> int:
        return config.heads * (self._columns(config) + 1) * config.vector + config.keys * (1 + config.vector // 2)

    def default(self) -> DecodeConfig:
        heads, queries, keys, depth, width = self.sizes
        groups, units = heads * queries, self.target.compute_units
        shared = [n for n in self.choices()["heads"] if self._sharing % n == 0 and groups // n >= 3 * units]
        if self.on_cpu:
            vector = max(2, self.narrowest, min(self.widest, power_above(min(depth, width))))
            count = max([1, *(n for n in shared if n * ceil_div(width, vector) <= 16)])
            return DecodeConfig(vector, count, 16 if self.widest == 16 else 8)
        vector = 8 if self._reads_halves and depth % 8 == 0 else 4
        members = min(16, power_above(ceil_div(width, vector)))
        own, items = max(2, min(8, members)), 256 if self.target.kind == "desktop" else 64
        keys = max(keys, items) if self.target.kind == "desktop" and self._has_open_keys else keys
        slices = min(power_above(ceil_div(keys, own)), max(1, items // members), 64)
        count = max([1, *(n for n in shared if n <= 4)])
        smaller = (DecodeConfig(vector, count, own, max(1, slices >> shift), members) for shift in range(7))
        return next(filter(self.is_valid, smaller), DecodeConfig())

    def build(self, kernel: Kernel, config: DecodeConfig) -> None:
        (heads, queries, keys, depth, _), items, vector = self.sizes, self.work_group(config), config.vector
        group, item = kernel.launch(heads // config.heads * queries, items)
        first_head, query = unflatten(group, [heads // config.heads, queries])
        own = [first_head * config.heads + offset for offset in range(config.heads)]
        length = self._length(kernel, own[0])
        part, member = unflatten(item, [config.slices, config.members])
        columns = [(at * config.members + member) * vector + lane(vector) for at in range(self._columns(config))]
        pieces, zero = ceil_div(depth, vector), constant(0, self.dtype, vector)
        array, wait = (kernel.private, lambda: None) if items == 1 else (kernel.local, kernel.barrier)
        held, scores = (array(config.heads * size, self.dtype) for size in (pieces * vector, config.block))
        for number, head in enumerate(own):

            def hold(piece: Index, number: int = number, head: Index = head) -> None:
                at = piece * vector + lane(vector)
                held[number * pieces * vector + at] = self.read(kernel, self.anchor.query, head, query, at)

            shares(pieces, item, hold)

        def score(first: Index, offset: Index) -> None:
            row, dots = clamp(first + offset, 0, keys - 1), [zero] * config.heads
            for at in (piece * vector + lane(vector) for piece in range(pieces)):
                for number, head in enumerate(own):
                    key = self.read(kernel, self.anchor.key, head, row, at)
                    dots[number] = multiply_add(held[number * pieces * vector + at], key, dots[number])
            for number, (head, dot) in enumerate(zip(own, dots, strict=True)):
                total = across_lanes(operator.add, dot)
                total = self.score(kernel, total, head, query, first + offset)
                is_padding = holds([first + offset - length]) if self._is_ragged else None
                scores[number * config.block + offset] = (
                    total if is_padding is None else select(is_padding, -inf, total)
                )

        per_head = 2 + len(columns)

        def add_block(step: Index, carried: list[Val]) -> list[Val]:
            first, updated = step * config.block, []
            wait()
            if items == 1:
                repeat(config.block, functools.partial(score, first), unroll=2)
            else:
                shares(config.block, item, functools.partial(score, first))
            wait()
            for number, head in enumerate(own):
                old_peak, total, *results = carried[number * per_head : (number + 1) * per_head]
                mine = scores[number * config.block + part * config.keys + lane(config.keys)]
                peak = larger(old_peak, across_lanes(larger, mine))
                fade, weights = exp(old_peak - peak), exp(mine - peak)
                results = [result * fade for result in results]
                for offset in range(config.keys):
                    key = first + part * config.keys + offset
                    inside = [length - 1 - key] if self._is_ragged else within([key], [keys])
                    values = (self.read(kernel, self.anchor.value, head, key, at, inside) for at in columns)
                    results = [multiply_add(weights[offset], *pair) for pair in zip(values, results, strict=True)]
                updated += [peak, total * fade + across_lanes(operator.add, weights), *results]
            return updated

        initial = [self.lowest(), constant(0, self.dtype), *[zero] * len(columns)] * config.heads
        merge = functools.partial(merge_states, per_head)
        steps = (length + (config.block - 1)) // config.block if self._is_ragged else ceil_div(keys, config.block)
        carried = Summation().merged(steps, initial, add_block, merge, 1, config.keys)
        partials, team = [], (member, part, config.slices, config.members)
        for number in range(config.heads):
            peak, total, *results = carried[number * per_head : (number + 1) * per_head]
            fade = exp(peak - all_reduce(kernel, peak, larger, *team))
            factor = fade / all_reduce(kernel, total * fade, operator.add, *team)
            partials += [
                (Index() + number, at, self.normalised(x, factor)) for at, x in zip(columns, results, strict=True)
            ]

        def finish(number: Index, column: Index, value: Val) -> None:
            self.store(kernel, own[0] + number, query, column, value)

        if config.slices == 1:
            for each in partials:
                finish(*each)
        else:
            shape = config.heads, len(columns) * config.members * vector
            shared = kernel.local(config.slices * shape[0] * shape[1], self.dtype)
            sum_slices(kernel, shared, partials, shape, part, item, finish, config.members)
