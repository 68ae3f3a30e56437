"""Ops that move elements in a pattern known at compile time."""

import itertools
from collections.abc import Sequence

from texelc.compiler.importer.lowering import caches, values
from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering.registry import (
    Ints,
    Site,
    axes_of,
    axis_of,
    check,
    check_choice,
    check_rank,
    numbers,
    op,
    require_constants,
)
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.values import Reader, Value, dtype_of, indexed, reshape, size_of
from texelc.runtime.sizes.dim import holds, larger, smaller


@op("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    rank = len(x.shape)
    order = list(reversed(range(rank))) if perm is None else axes_of(perm, rank)
    check(len(order) == rank, f"perm {order} does not fit the shape {list(x.shape)}")
    return values.transpose(x, order)


@op("Concat")
def concat(*parts: Value, axis: int) -> Value:
    # Exporters join tensors with an empty one of any shape, such as a cache before its first step.
    filled = [part for part in parts if size_of(part)] or parts
    return caches.concat(filled, axis_of(axis, len(filled[0].shape)))


@op("Split")
def split_(x: Value, split: Ints | None = None, *, axis: int = 0, num_outputs: int = 0, site: Site) -> list[Value]:
    axis = axis_of(axis, len(x.shape))
    total, count = x.shape[axis], len(site.outputs)
    check(num_outputs in (0, count), f"num_outputs is {num_outputs}, but the node has {count} outputs")
    share = -(-total // count)
    sizes = numbers(split) or [larger(0, smaller(share, total - share * part)) for part in range(count)]
    fits = len(sizes) == count and sum(sizes) == total and all(size >= 0 for size in sizes)
    check(fits, f"cannot split {total} elements into {count} parts of sizes {sizes}")
    bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
    return [values.part(x, axis, start, stop) for start, stop in bounds]


def _slice_range(size: int, start: int, end: int, step: int) -> values.Span:
    check(step, "a step must not be 0")
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return values.span(smaller(larger(start, 0), size), smaller(larger(end, 0), size), step)
    return values.span(smaller(larger(start, 0), size - 1), smaller(larger(end, -1), size - 1), step)


@op("Slice")
def slice_(x: Value, starts: Ints, ends: Ints, axes: Ints | None = None, steps: Ints | None = None) -> Value:
    require_constants(starts, ends, axes, steps)
    count = len(numbers(starts))
    chosen = axes_of(range(count) if axes is None else axes, len(x.shape))
    bounds = numbers(starts), numbers(ends), numbers(steps) or [1] * count
    check({len(each) for each in (chosen, *bounds)} == {count}, "starts, ends, axes and steps differ in length")
    ranges = [values.Span(0, size) for size in x.shape]
    for axis, *bound in zip(chosen, *bounds, strict=True):
        ranges[axis] = _slice_range(x.shape[axis], *bound)
    return values.take(x, ranges)


@op("Tile")
def tile(x: Value, repeats: Value) -> Value:
    counts = numbers(repeats)
    check(len(counts) == len(x.shape), f"the repeats {counts} do not fit the shape {list(x.shape)}")
    if min(counts, default=0) > 0 and all(count == 1 or size == 1 for size, count in zip(x.shape, counts, strict=True)):
        return values.expand(x, counts)

    def body(coords: list[Scalar], read: Reader) -> Scalar:
        return read(*(coord % size for coord, size in zip(coords, x.shape, strict=True)))

    return indexed([size * count for size, count in zip(x.shape, counts, strict=True)], dtype_of(x), body, x)


def _padded_source(coord: Scalar, before: int, size: int, mode: str) -> Scalar:
    if mode == "wrap":
        return (coord + -before % size) % size
    if mode == "edge" or not holds(size - 2):
        return s.clip(coord - before, 0, size - 1)
    period = 2 * (size - 1)
    phase = (coord + -before % period) % period
    return s.minimum(phase, period - phase)


def _pad_constant(x: Value, before: list[int], after: list[int], filler: Value) -> Value:
    if (number := values.number_in(filler)) is not None:
        return values.pad(x, before, after, number)

    def body(coords: list[Scalar], read: Reader, read_filler: Reader) -> Scalar:
        at = [coord - amount for coord, amount in zip(coords, before, strict=True)]
        return select(s.inside(at, x.shape), read(*at), read_filler())

    shape = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    return indexed(shape, dtype_of(x), body, x, reshape(filler, ()))


@op("Pad")
def pad(
    x: Value,
    pads: Ints,
    constant_value: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str = "constant",
    value: float = 0.0,
) -> Value:
    require_constants(pads, axes)
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    rank, amounts = len(x.shape), numbers(pads)
    chosen = range(rank) if axes is None else axes_of(axes, rank)
    check(len(amounts) == 2 * len(chosen), f"{len(amounts)} pads do not fit {len(chosen)} axes")
    before, after = [0] * rank, [0] * rank
    for place, axis in enumerate(chosen):
        before[axis], after[axis] = amounts[place :: len(chosen)]
    shape = [sum(sizes) for sizes in zip(before, x.shape, after, strict=True)]
    check(all(size >= 0 for size in shape), f"the pads {amounts} remove more than all of {list(x.shape)}")

    kept = [values.span(larger(0, -b), size - larger(0, -a)) for b, size, a in zip(before, x.shape, after, strict=True)]
    x = values.take(x, kept)
    before, after = ([larger(0, amount) for amount in side] for side in (before, after))
    if mode == "constant":
        filler = constant_value
        if filler is None or not size_of(filler):
            filler = values.full((), value, dtype_of(x))
        return _pad_constant(x, before, after, filler) if size_of(x) else values.expand(reshape(filler, ()), shape)
    check(size_of(x) or 0 in shape, f"cannot pad an empty tensor in {mode} mode")

    def body(coords: list[Scalar], read: Reader) -> Scalar:
        axes = zip(coords, before, x.shape, after, strict=True)
        return read(*(_padded_source(at, b, size, mode) if b or a else at for at, b, size, a in axes))

    return indexed(shape, dtype_of(x), body, x)


@op("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    check_rank(x, "the input", 4, 4)
    check_choice("mode", mode, ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    side = blocksize
    check(side > 0 and channels % side**2 == 0, f"{channels} channels cannot fill blocks of {side} by {side}")
    depth = channels // side**2
    split, order = (
        ((side, side, depth), (0, 3, 4, 1, 5, 2)) if mode == "DCR" else ((depth, side, side), (0, 1, 4, 2, 5, 3))
    )
    blocks = values.transpose(reshape(x, (batch, *split, height, width)), order)
    return reshape(blocks, (batch, depth, height * side, width * side))


@op("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    check_rank(x, "the input", 4, 4)
    check_choice("mode", mode, ("DCR", "CRD"))
    batch, channels, height, width = x.shape
    side = blocksize
    check(side > 0 and height % side == width % side == 0, f"blocks of {side} do not tile {height} by {width}")
    blocks = reshape(x, (batch, channels, height // side, side, width // side, side))
    moved = values.transpose(blocks, (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4))
    return reshape(moved, (batch, channels * side**2, height // side, width // side))


@op("Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    check_rank(x, "the input", 2)

    def body(coords: list[Scalar], read: Reader, read_k: Reader) -> Scalar:
        diagonal = coords[-1] - coords[-2]
        limit = s.clip(read_k(), -x.shape[-2], x.shape[-1]).cast("index")
        return select(diagonal >= limit if upper else diagonal <= limit, read(*coords), 0)

    return indexed(x.shape, dtype_of(x), body, x, values.full((), 0, "int64") if k is None else reshape(k, ()))
