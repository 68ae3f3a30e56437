"""Attention for a query or two, as when a language model decodes. It is bound by the reading of keys and values.

A work-group takes one query of the heads that share their keys. It splits each block of keys into slices, and the
members of a slice each sum some columns of its values. If they lie in one sub-group, they also score its keys together,
with no barrier. Otherwise the scores pass through local memory.
"""

import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import inf, prod
from typing import NamedTuple

from texelc.compiler.builder.control import clamp, holds, repeat
from texelc.compiler.builder.index import Index, as_index, lane, unflatten, variable, within
from texelc.compiler.builder.rounding import ceil_div, power_above, powers
from texelc.compiler.builder.summation import Summation
from texelc.compiler.builder.values import (
    Val,
    across_lanes,
    constant,
    join,
    larger,
    maximum,
    minimum,
    multiply_add,
    select,
)
from texelc.compiler.ir import ops
from texelc.compiler.kernels.attention.common import Attention, exp, merge_states
from texelc.compiler.kernels.base.cooperate import all_reduce, all_reduce_elements, exchange_width, shares, sum_slices
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.views.producers import origin
from texelc.compiler.kernels.views.storage import CACHE_LINE, Stored, prefetch
from texelc.dialects.nn_decoding import RaggedAttentionOp
from texelc.dialects.types import dtype_of, itemsize
from texelc.dialects.typical import estimating
from texelc.runtime.sizes.dim import divide, divides, is_open

ROWS_AHEAD = 32
"""A CPU fetches keys and values so far ahead of those that it scores."""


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


class _Own(NamedTuple):
    """A work-item's heads and query, the number of their keys, its slice, and its number in that."""

    heads: list[Index]
    query: Index
    length: Index
    part: Index
    member: Index


Scorer = Callable[[Index], Iterator[Val]]
"""It takes the first key of a block. For each head, it yields the scores of the work-item's slice."""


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

    def _scores_together(self, config: DecodeConfig) -> bool:
        width = exchange_width(self.target)
        return 1 < config.members <= width and self.work_group(config) % width == 0 and self.dtype == "float32"

    def local_elements(self, config: DecodeConfig) -> int:
        if self.work_group(config) == 1:
            return 0
        queries = ceil_div(self.sizes[3], config.vector) * config.vector
        results = self.work_group(config) * self._columns(config) * config.vector
        exchanged = 2 * all_reduce_elements(config.members, config.slices, 1)
        if self._scores_together(config):
            return config.heads * (results * config.members // exchange_width(self.target) + exchanged)
        return config.heads * (queries + config.block + results + exchanged)

    def registers(self, config: DecodeConfig) -> int:
        return config.heads * (self._columns(config) + 1) * config.vector + config.keys * (1 + config.vector // 2)

    def default(self) -> DecodeConfig:
        heads, queries, keys, depth, width = self.sizes
        groups, least = heads * queries, self.target.compute_units * (1.5 if self.target.kind == "desktop" else 3)
        shared = [n for n in self.choices()["heads"] if self._sharing % n == 0 and groups // n >= least]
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

    def _in_sub_groups(self, kernel: Kernel, config: DecodeConfig, own: _Own) -> Scorer:
        """Each member multiplies some terms of all the slice's keys."""
        (_, _, keys, depth, _), vector, anchor = self.sizes, config.vector, self.anchor
        count = ceil_div(depth, vector * config.members)
        terms = [(at * config.members + own.member) * vector + lane(vector) for at in range(count)]
        queries = [[self.read(kernel, anchor.query, head, own.query, at) for at in terms] for head in own.heads]

        def dot(head: Index, query: list[Val], key: Index) -> Val:
            total, row = constant(0, self.dtype), clamp(key, 0, keys - 1)
            for part, at in zip(query, terms, strict=True):
                piece = self.read(kernel, anchor.key, head, row, at)
                for one in range(vector):
                    total = multiply_add(part[one], piece[one], total)
            return total

        def scores(first: Index) -> Iterator[Val]:
            rows = [first + own.part * config.keys + offset for offset in range(config.keys)]
            for head, query in zip(own.heads, queries, strict=True):
                dots = join([dot(head, query, key) for key in rows])
                dots = all_reduce(kernel, dots, operator.add, own.part, own.member, config.members, stride=1)
                yield join([self._score(kernel, own, dots[at], head, key) for at, key in enumerate(rows)])

        return scores

    def _through_memory(self, kernel: Kernel, config: DecodeConfig, own: _Own) -> Scorer:
        """Each work-item scores whole keys of the block, for whichever slice."""
        (_, _, keys, depth, _), items, vector = self.sizes, self.work_group(config), config.vector
        pieces, item = ceil_div(depth, vector), own.part * config.members + own.member
        array, wait = (kernel.private, lambda: None) if items == 1 else (kernel.local, kernel.barrier)
        held, block = (array(config.heads * size, self.dtype) for size in (pieces * vector, config.block))
        for number, head in enumerate(own.heads):

            def hold(piece: Index, number: int = number, head: Index = head) -> None:
                at = piece * vector + lane(vector)
                held[number * pieces * vector + at] = self.read(kernel, self.anchor.query, head, own.query, at)

            shares(pieces, item, hold)

        def score(first: Index, offset: Index) -> None:
            if self.target.has("prefetch"):
                self._prefetch(kernel, own.heads[0], clamp(first + offset + ROWS_AHEAD, 0, keys - 1))
            row, dots = clamp(first + offset, 0, keys - 1), [constant(0, self.dtype, vector)] * config.heads
            for at in (piece * vector + lane(vector) for piece in range(pieces)):
                for number, head in enumerate(own.heads):
                    key = self.read(kernel, self.anchor.key, head, row, at)
                    dots[number] = multiply_add(held[number * pieces * vector + at], key, dots[number])
            for number, (head, dot) in enumerate(zip(own.heads, dots, strict=True)):
                total = across_lanes(operator.add, dot)
                block[number * config.block + offset] = self._score(kernel, own, total, head, first + offset)

        def scores(first: Index) -> Iterator[Val]:
            wait()
            if items == 1:
                repeat(config.block, functools.partial(score, first), unroll=2)
            else:
                shares(config.block, item, functools.partial(score, first))
            wait()
            for number in range(config.heads):
                yield block[number * config.block + own.part * config.keys + lane(config.keys)]

        return scores

    def _prefetch(self, kernel: Kernel, head: Index, row: Index) -> None:
        """Fetches a key and its value. Other heads lie between a cache's rows, so a core does not foresee them."""
        for view in map(kernel.view, (self.anchor.key, self.anchor.value)):
            stored, _ = origin(view, self.coords(view, head, row, Index()))
            if isinstance(stored, Stored) and not stored.layout.is_texture:
                for column in range(0, view.shape[-1], CACHE_LINE // itemsize(dtype_of(stored.memory))):
                    prefetch(stored, stored.offset(origin(view, self.coords(view, head, row, as_index(column)))[1]))

    def _score(self, kernel: Kernel, own: _Own, product: Val, head: Index, key: Index) -> Val:
        score = self.score(kernel, product, head, own.query, key)
        return select(holds([key - own.length]), -inf, score) if self._is_ragged else score

    def _value(self, kernel: Kernel, own: _Own, head: Index, key: Index, at: Index) -> Val:
        """Returns zeros past the last key. A GPU loads all the same, since loads in branches wait in turn."""
        inside = [own.length - 1 - key] if self._is_ragged else within([key], self.sizes[2:3])
        if self.on_cpu or not inside:
            return self.read(kernel, self.anchor.value, head, key, at, inside)
        nearest = clamp(key, 0, self.sizes[2] - 1)
        return select(holds(inside), self.read(kernel, self.anchor.value, head, nearest, at), 0)

    def build(self, kernel: Kernel, config: DecodeConfig) -> None:
        (heads, queries, keys, *_), vector = self.sizes, config.vector
        group, item = kernel.launch(heads // config.heads * queries, self.work_group(config))
        first_head, query = unflatten(group, [heads // config.heads, queries])
        part, member = unflatten(item, [config.slices, config.members])
        own_heads = [first_head * config.heads + offset for offset in range(config.heads)]
        own = _Own(own_heads, query, length := self._length(kernel, own_heads[0]), part, member)
        columns = [(at * config.members + member) * vector + lane(vector) for at in range(self._columns(config))]
        scores = (self._in_sub_groups if self._scores_together(config) else self._through_memory)(kernel, config, own)
        per_head, zero = 2 + len(columns), constant(0, self.dtype, vector)

        def add_block(step: Index, carried: list[Val]) -> list[Val]:
            first, updated = step * config.block, []
            for number, (head, mine) in enumerate(zip(own.heads, scores(first), strict=True)):
                old_peak, total, *results = carried[number * per_head : (number + 1) * per_head]
                peak = larger(old_peak, across_lanes(larger, mine))
                fade, weights = exp(old_peak - peak), exp(mine - peak)
                results = [result * fade for result in results]
                for offset in range(config.keys):
                    values = (self._value(kernel, own, head, first + part * config.keys + offset, at) for at in columns)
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
            self.store(kernel, own.heads[0] + number, query, column, value)

        if config.slices == 1:
            for each in partials:
                finish(*each)
        else:
            shape = config.heads, len(columns) * config.members * vector
            near = exchange_width(self.target) // config.members if self._scores_together(config) else 1
            shared = kernel.local(config.slices // near * shape[0] * shape[1], self.dtype)
            sum_slices(kernel, shared, partials, shape, part, item, finish, config.members)
