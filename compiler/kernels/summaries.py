"""The two stages that find the statistics of long rows, for a norm or a softmax that is then a pointwise step.

The first summarises each part of a row in two numbers, and the second merges a row's summaries. Either reads its
input twice, first for the mean or the peak and then for the distances from it, so nothing cancels. A CPU finds
the part in its cache for the second reading. A GPU does not, so it takes a norm's distances from the mean of a sample.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property

import numpy as np

from texelc.compiler.builder.control import holds
from texelc.compiler.builder.index import Coords, Index, within
from texelc.compiler.builder.rounding import ceil_div, powers
from texelc.compiler.builder.summation import corrected_moments
from texelc.compiler.builder.values import Val, apply, as_val, constant, larger, minimum, select
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.rows import UNROLLED_STEPS, Row, RowsConfig, RowWise, Term
from texelc.dialects.attributes import get
from texelc.dialects.types import shape_of
from texelc.runtime.sizes.dim import is_long, is_open, upper

LEAST_SAMPLE = 1 / 32
"""The mean of this share of a part lies within six deviations of the whole's, so at most five bits cancel."""


def _square(value: Val) -> Val:
    return value * value


def _part_length(part: Index, span: int, length: int, dtype: str) -> Val:
    """Returns the number of elements in a part. The last one may be short."""
    return constant(span, dtype) if length % span == 0 else minimum(as_val(length - part * span), span).cast(dtype)


def _peak_and_rest(row: Row, dtype: str, x: Term, rest: Term) -> tuple[Val, Val]:
    """Returns the peak, and `Σ exp(x - peak) · (1 + rest) - 1`. Beside that 1, a small sum would be rounded away.

    The peak is never -inf, so that a part that is all masked adds nothing.
    """
    peak = row.total(float(np.finfo(dtype).min), larger, lambda at, total: larger(total, x(at)))

    def term(at: list[Index]) -> Val:
        below = x(at) - peak
        return select(below.eq(0), rest(at), apply("math.exp", below) * (rest(at) + 1))

    return peak, row.sum(term) + (row.sum(lambda at: (x(at) - peak).eq(0).cast(dtype)) - 1)


class _Stage(RowWise):
    @property
    def _contiguous_axis(self) -> int:
        source = self.anchor.input
        axes = [axis for axis, size in enumerate(shape_of(source)) if is_long(size)]
        axes = axes or [0]  # The least tier of a plan may be for a single element.
        return next((axis for axis in axes if self.dispatch.is_contiguous(source, axis)), axes[-1])


class Summarise(_Stage):
    """Its loops are the axes of the input, with the parts and their elements in place of the long axis."""

    name = "summarise"
    kinds = ("summarise",)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        axis = get(self.anchor, "axis")
        return (*self.shape[:axis], self.shape[axis] // 2, get(self.anchor, "span"), *self.shape[axis + 1 :])

    def default(self) -> RowsConfig:
        """A GPU's team is large enough for its first reads to be a sample of the part."""
        config = usual = super().default()
        least = LEAST_SAMPLE * upper(self.length) / UNROLLED_STEPS
        while not self.on_cpu and not self.along and config.team < least and config.teams > 1:
            config = replace(config, team=2 * config.team, teams=config.teams // 2)
        return config if self.is_valid(config) else usual

    def vectors(self) -> list[int]:
        """A desktop GPU reads eight halves at once."""
        is_narrow = self.target.kind == "desktop" and self.dispatch.is_in_halves(self.anchor.input)
        return powers(1, 8) if is_narrow else super().vectors()

    @cached_property
    def reduced(self) -> list[int]:  # type: ignore[override]
        return [get(self.anchor, "axis") + 1]

    @cached_property
    def lanes_loop(self) -> int:  # type: ignore[override]
        return self._contiguous_axis + (self._contiguous_axis >= get(self.anchor, "axis"))

    def build(self, kernel: Kernel, config: RowsConfig) -> None:
        row, source = Row(kernel, self, config), kernel.view(self.anchor.input)
        axis, span, kind = (get(self.anchor, name) for name in ("axis", "span", "kind"))
        part, length, zero = row.loops[axis], source.shape[axis], constant(0, self.dtype)

        def coords(loops: Coords, position: Index) -> list[Index]:
            return [*loops[:axis], position, *loops[axis + 2 :]]

        def each(function: Callable[[Val], Val], past_end: float) -> Term:
            def term(at: list[Index]) -> Val:
                position = part * span + at[axis + 1]
                value = function(source.load(coords(at, position)))
                inside = within([position], [length]) if length % span else []
                return select(holds(inside), value, past_end) if inside else value

            return term

        if "softmax" in kind:
            summary = _peak_and_rest(row, self.dtype, each(lambda x: x, -math.inf), lambda at: zero)
        elif kind == "rms":
            summary = zero, row.sum(each(_square, 0))
        else:
            count = _part_length(part, span, length, self.dtype)
            samples = not self.on_cpu and not is_open(span) and LEAST_SAMPLE * span <= row.head < span
            (total,) = row.sums([each(lambda x: x, 0)], in_head=samples)
            guess = total / (minimum(count, row.head) if samples else count)
            summary = row.moments(guess, each(lambda x: x - guess, 0), count)
        for position, value in zip((part, part + self.sizes[axis]), summary, strict=True):
            kernel.store(coords(row.loops, position), value, [*row.exists, *row.is_leader])


class MergeSummaries(_Stage):
    """Its loops are the axes of the input, of which the last merged one runs over the parts."""

    name = "merge-summaries"
    kinds = ("merge_summaries",)

    @cached_property
    def sizes(self) -> tuple[int, ...]:
        sizes = list(shape_of(self.anchor.input))
        sizes[get(self.anchor, "axes")[-1]] //= 2
        return tuple(sizes)

    @cached_property
    def reduced(self) -> list[int]:  # type: ignore[override]
        return sorted(get(self.anchor, "axes"), key=lambda axis: axis == self.lanes_loop)

    @cached_property
    def lanes_loop(self) -> int:  # type: ignore[override]
        return self._contiguous_axis

    def build(self, kernel: Kernel, config: RowsConfig) -> None:
        row, first = Row(kernel, self, config), kernel.view(self.anchor.input).load
        axes, span, length, kind = (get(self.anchor, name) for name in ("axes", "span", "length", "kind"))
        axis = axes[-1]

        def second_of(at: Coords, distance: int) -> list[Index]:
            return [*at[:axis], at[axis] + distance, *at[axis + 1 :]]

        def second(at: list[Index]) -> Val:
            return first(second_of(at, ceil_div(length, span)))

        def count(at: list[Index]) -> Val:
            return _part_length(at[axis], span, length, self.dtype)

        if "softmax" in kind:
            shift, rest = _peak_and_rest(row, self.dtype, first, second)
            factor = apply("math.log1p", rest) if kind == "log_softmax" else 1 / (rest + 1)
        else:
            elements = length * math.prod(self.sizes[other] for other in axes[:-1])
            guess = row.sum(lambda at: first(at) * count(at)) / elements
            rest = row.sum(lambda at: (first(at) - guess) * count(at))
            squares = row.sum(lambda at: second(at) + _square(first(at) - guess) * count(at))
            shift, squares = corrected_moments(guess, rest, squares, elements)
            factor = 1 / apply("math.sqrt", squares / elements + get(self.anchor, "epsilon"))
        for position, value in enumerate((shift, factor)):
            kernel.store(second_of(row.loops, position), value, [*row.exists, *row.is_leader])
