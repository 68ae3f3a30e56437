"""Loops that add many terms, and lose hardly more than pairwise summation does.

One float32 total that takes a million terms in turn is off by parts in a thousand. So a long loop is cut into blocks
that each start from nothing, and their totals are merged in blocks again:

    for i in range(n): total += x[i]    ->    for block in range(n / 128):
                                                  part = 0
                                                  for i in block: part += x[i]
                                                  total += part

Nothing is unrolled, and the depth of the nest follows the largest count, so a count may be a run-time value.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from texelc.compiler.builder.control import clamp, fold, narrow
from texelc.compiler.builder.index import Index, Indexish, as_index
from texelc.compiler.builder.values import Val, constant, maximum
from texelc.dialects.types import is_float
from texelc.runtime.sizes.dim import upper

BLOCK = 128
"""A total takes at most so many terms before it is merged."""
FAN_IN = 64
"""At most so many totals are merged into one."""
SERIAL_PRODUCTS = 4608
"""A product's accumulator takes so many terms without blocks, as in a 3x3 convolution of 512 channels. Blocks would
double a tile of registers, and such a sum is typically off by one part in a million."""

HALF_TERMS = 16
"""A sum in half precision takes at most so many terms before it is added to a float32 total."""

Body = Callable[[Index, list[Val]], Sequence[Val]]
Merge = Callable[[list[Val], list[Val]], Sequence[Val]]


def _add(totals: list[Val], parts: list[Val]) -> list[Val]:
    return list(map(operator.add, totals, parts))


@dataclass(frozen=True)
class Summation:
    """Builds the loops of one sum: in blocks if it `is_blocked`, and else plainly."""

    is_blocked: bool = True

    @staticmethod
    def of_products(terms: int, dtype: str) -> "Summation":
        """Returns the summation for accumulators of `dtype` that each take `terms` products."""
        return Summation(is_float(dtype) and upper(terms) > SERIAL_PRODUCTS)

    def fold(self, count: Indexish, totals: Sequence[Val], body: Body, unroll: int = 0, terms: int = 1) -> list[Val]:
        """Works as `control.fold` does, for a `body` that adds `terms` terms to each of the `totals`."""
        if not self._is_long(count, terms):
            return fold(count, totals, body, unroll)
        zeros = [constant(0, total.dtype, total.lanes) for total in totals]
        return _add(list(totals), self.merged(count, zeros, body, _add, unroll, terms))

    def fold_halves(
        self,
        count: Indexish,
        totals: Sequence[Val],
        body: Body,
        unroll: int,
        terms: int,
        check: Callable[[list[Val]], None],
    ) -> list[Val]:
        """Works as `fold` does, for a `body` that adds to sums in half precision. `check` gets each block of those."""
        span, last = max(1, HALF_TERMS // terms), as_index(count).most - 1

        def add_block(number: Index, sums: list[Val]) -> list[Val]:
            is_whole = as_index(count).is_multiple(span)
            turns = span if is_whole else clamp(as_index(count) - number * span, 0, span)
            zeros = [constant(0, "float16", total.lanes) for total in totals]
            parts = fold(turns, zeros, lambda turn, state: body(narrow(number * span + turn, 0, last), state), unroll)
            check(parts)
            return [total + part.cast(total.dtype) for total, part in zip(sums, parts, strict=True)]

        return self.fold((as_index(count) + (span - 1)) // span, totals, add_block, 1, terms * span)

    def merged(
        self, count: Indexish, empty: Sequence[Val], body: Body, merge: Merge, unroll: int = 0, terms: int = 1
    ) -> list[Val]:
        """Folds `body` over a state that starts `empty`, where `merge` joins the states of two blocks."""
        if not self._is_long(count, terms):
            return fold(count, empty, body, unroll)
        last, shortest = as_index(count).most - 1, max(1, BLOCK // upper(terms))

        def block(first: Index, span: int) -> list[Val]:
            turns = clamp(as_index(count) - first, 0, span)
            if span == shortest:
                return fold(turns, empty, lambda turn, state: body(narrow(first + turn, 0, last), state), unroll)
            inner = span // FAN_IN

            def add_block(number: Index, state: list[Val]) -> Sequence[Val]:
                return merge(state, block(first + number * inner, inner))

            return fold((turns + (inner - 1)) // inner, empty, add_block, unroll=1)

        longest = shortest
        while longest <= upper(last):
            longest *= FAN_IN
        return block(Index(), longest)

    def _is_long(self, count: Indexish, terms: int) -> bool:
        return self.is_blocked and as_index(count).high > max(1, BLOCK // upper(terms))


def corrected_moments(guess: Val, rest: Val, squares: Val, count: Val | int) -> tuple[Val, Val]:
    """Returns the mean of some elements, and the sum of their squared distances from it.

    `rest` and `squares` sum their distances from a `guess` of the mean. A constant row so gets its exact mean, whose
    last place a tiny epsilon would magnify.
    """
    return guess + rest / count, maximum(squares - rest * (rest / count), 0)
