"""What the attention schedules share. Each keeps a running softmax over blocks of keys, and never stores the scores."""

import math
from dataclasses import dataclass
from functools import partial, reduce

import numpy as np

from texelc.compiler.builder.control import clamp, holds
from texelc.compiler.builder.index import Bounds, Index, as_index, broadcast, lane, unflatten, variable, within
from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.builder.summation import Summation
from texelc.compiler.builder.values import Val, apply, as_val, constant, larger, maximum, minimum, select
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.schedule import C, Schedule
from texelc.compiler.kernels.views.view import View
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.nn import CAP, GUARDED, HIDING, MASKED, SPAN_QUERIES
from texelc.dialects.types import shape_of
from texelc.runtime.sizes.dim import upper

exp = partial(apply, "math.exp")


def merge_states(size: int, state: list[Val], other: list[Val]) -> list[Val]:
    """Joins the running softmaxes of two sets of keys. Each query has `size` values: its peak, and then its sums."""
    merged = []
    for at in range(0, len(state), size):
        peak = larger(state[at], other[at])
        own, theirs = exp(state[at] - peak), exp(other[at] - peak)
        merged += [peak, *(state[i] * own + other[i] * theirs for i in range(at + 1, at + size))]
    return merged


@dataclass(frozen=True)
class Blocks:
    """The blocks of keys that some queries of one head need."""

    first: Index
    count: Index
    zeros: tuple[Index, Index] | None = None
    """The bias is zero for all those queries, from the first of these keys up to the second."""

    def has_bias(self, start: Index, keys: int) -> list[Index]:
        """Returns the bounds under which so many keys from `start` may have a bias."""
        if self.zeros is None:
            return []
        before, after = self.zeros[0] - start, start + keys - self.zeros[1]
        return [
            variable(maximum(as_val(before), as_val(after)), min(before.low, after.low), max(before.high, after.high))
            - 1
        ]


class Attention(Schedule[C]):
    kinds = ("attention",)

    @property
    def sizes(self) -> tuple[int, ...]:
        """These are the heads, the queries, the keys, the depth of a key and the depth of a value."""
        return math.prod(self.shape[:-2]), self.shape[-2], *shape_of(self.anchor.key)[-2:], self.shape[-1]

    @property
    def flops(self) -> int:
        heads, queries, keys, depth, width = self.sizes
        return 2 * heads * queries * keys * (depth + width)

    def gains_by_tier(self) -> bool:
        return True

    def summation(self, parts: int = 1) -> Summation:
        """Returns how to add over the keys, if each total takes one of so many `parts` of them."""
        return Summation.of_products(self.sizes[2] // parts, self.dtype)

    def lowest(self, lanes: int = 1) -> Val:
        """The running maximum starts finite, so that a block of scores that are all -inf adds nothing."""
        return constant(float(np.finfo(self.dtype).min), self.dtype, lanes)

    def coords(self, view: View, head: Index, row: Index, column: Index) -> list[Index]:
        return [*broadcast([*unflatten(head, self.shape[:-2]), row], view.shape[:-1]), column]

    def read(
        self, kernel: Kernel, tensor: ir.Value, head: Index, row: Index, column: Index, bounds: Bounds = ()
    ) -> Val:
        """Returns elements of an operand, and zero past its last column or outside `bounds`."""
        view = kernel.view(tensor)
        return view.masked(self.coords(view, head, row, column), [*bounds, *within([column], view.shape[-1:])])

    def bias(self, kernel: Kernel, head: Index, query: Index, key: Index) -> Val:
        view = kernel.view(self.anchor.bias)
        return view.load(broadcast([*unflatten(head, self.shape[:-2]), query, key], view.shape))

    def blocks(self, kernel: Kernel, head: Index, top: Index, queries: int, block: int) -> Blocks:
        """Returns the blocks in which any of so many queries from `top` sees a key. There is at least one."""
        keys, every = self.sizes[2], ceil_div(self.sizes[2], block)
        if self.anchor.spans is None:
            return Blocks(Index(), as_index(every))
        view = kernel.view(self.anchor.spans)
        groups = ceil_div(queries, SPAN_QUERIES) + bool(queries % SPAN_QUERIES) if upper(view.shape[-2]) > 1 else 1
        rows = (clamp(top // SPAN_QUERIES + group, 0, view.shape[-2] - 1) for group in range(groups))
        spans = [view.load(self.coords(view, head, row, lane(4))) for row in rows]
        greatest, least = reduce(maximum, spans), reduce(minimum, [each[3] for each in spans])
        numbers = greatest[0], greatest[1], greatest[2], least
        tail, end, *zeros = (variable(minimum(each.cast("index"), keys), 0, keys) for each in numbers)
        first = clamp((keys - tail) // block, 0, every - 1)
        return Blocks(first, clamp((end + (block - 1)) // block - first, 1, every), (zeros[0], zeros[1]))

    def scaled(self, product: Val) -> Val:
        score, cap = product * get(self.anchor, "scale"), get(self.anchor, CAP)
        return score if cap is None else apply("math.tanh", score) * cap

    def biased(self, score: Val, bias: Val) -> Val:
        """Returns a score plus its bias. Where a mask hides the key it returns the bias alone, whatever the score."""
        return select(bias <= HIDING, bias, score + bias) if get(self.anchor, MASKED, False) else score + bias

    def score(self, kernel: Kernel, product: Val, head: Index, query: Index, key: Index, has_bias: bool = True) -> Val:
        """Returns the product scaled and biased, and -inf past the last key.

        Such a key's weight is 0, but it must still meet no value: an infinite one would make a NaN.
        """
        keys, score = self.sizes[2], self.scaled(product)
        if has_bias and self.anchor.bias is not None:
            score = self.biased(score, self.bias(kernel, head, query, clamp(key, 0, keys - 1)))
        return select(holds(inside), score, -math.inf) if (inside := within([key], [keys])) else score

    def normalised(self, result: Val, factor: Val) -> Val:
        """Returns a result times the factor that undoes its sum of weights. That is not finite if they are NaN."""
        return select(factor < math.inf, result * factor, 0) if get(self.anchor, GUARDED, False) else result * factor

    def store(self, kernel: Kernel, head: Index, query: Index, column: Index, value: Val) -> None:
        kernel.store([*unflatten(head, self.shape[:-2]), query, column], value)
