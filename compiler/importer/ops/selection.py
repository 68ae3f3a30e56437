"""Ops that keep some elements of a tensor, so that the size of the result depends on data."""

import math

import numpy as np

from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.importer.lowering import flow, values
from texelc.compiler.importer.lowering import scalars as s
from texelc.compiler.importer.lowering.registry import axis_of, check, check_rank, check_shape, op
from texelc.compiler.importer.lowering.scalars import Scalar, select
from texelc.compiler.importer.lowering.sorting import picked, sorted_indices
from texelc.compiler.importer.lowering.values import Reader, Value, cast, indexed, reshape, size_of
from texelc.compiler.importer.ops.indexing import taken
from texelc.compiler.importer.ops.ordering import cumulative_sum
from texelc.compiler.importer.reading.limits import most_of
from texelc.compiler.ir import tensors
from texelc.runtime.sizes.dim import NotGeneral, is_open, upper

_BLOCK = 128
"""The marks are counted in blocks of so many."""
_MAX_UNIQUE_COLUMNS = 64


def _flat(x: Value) -> Value:
    return reshape(x, [size_of(x)])


def marked_positions(x: Value) -> Value:
    """Returns the row-major position of each element that is not zero, as int32."""
    if isinstance(x, np.ndarray):
        return np.flatnonzero(x).astype("int32")
    return flow.current().once(("marked", x), lambda: _search(cast(_flat(x), "bool")))


def _search(marks: Value) -> Value:
    """Each result finds its block by bisecting the running counts, and then its mark within that block."""
    (size,), block = marks.shape, min(_BLOCK, upper(marks.shape[0]))
    blocks = ceil_div(size, block)

    def is_marked(position: Scalar, read: Reader) -> Scalar:
        return ((position < size) & read(position)).cast("int32")

    spread = indexed((blocks, block), "int32", lambda at, read: is_marked(at[0] * block + at[1], read), marks)
    running = cumulative_sum(values.reduce(spread, [1], "add"), 0)
    total = indexed(
        [1], "int32", lambda _, read: select(s.as_scalar(blocks, "int32") > 0, read(blocks - 1), 0), running
    )
    (count,) = flow.current().read(values.tensor(total), most=size)

    def position(at: list[Scalar], read: Reader, read_running: Reader) -> Scalar:
        wanted, first = at[0].cast("int32"), s.as_scalar(0, "int32")
        for bit in reversed(range((ceil_div(most_of(size), block) - 1).bit_length())):
            further = first + (1 << bit)
            first = select((further < blocks) & (read_running(further - 1) <= wanted), further, first)
        before = select(first > 0, read_running(first - 1), 0)

        def step(offset: Scalar, seen: Scalar, passed: Scalar) -> list[Scalar]:
            seen += is_marked(first * block + offset, read)
            return [seen, passed + (seen <= wanted).cast("int32")]

        return s.loop(block, [before, first * block], step)[1]

    return indexed([count], "int32", position, marks, running, turns=block)


@op("NonZero")
def non_zero(x: Value) -> Value:
    """A scalar counts as a vector of one element, as in onnxruntime."""
    positions, shape = marked_positions(x), x.shape or (1,)

    def body(at: list[Scalar], read: Reader) -> Scalar:
        rest, found = read(at[1]), s.as_scalar(0, "int32")
        for axis in reversed(range(1, len(shape))):
            found, rest = select(at[0].eq(axis), rest % shape[axis], found), rest / shape[axis]
        return select(at[0].eq(0), rest, found) if len(shape) > 1 else rest

    return indexed((len(shape), *positions.shape), "int64", body, positions)


@op("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    check_rank(condition, "the condition", 1, 1)
    source, along = (_flat(x), 0) if axis is None else (x, axis_of(axis, len(x.shape)))
    if condition.shape[0] - source.shape[along] > 0:
        condition = values.part(condition, 0, 0, source.shape[along])
    return taken(source, marked_positions(condition), along)


def _lexical_order(rows: Value) -> Value:
    """Returns the stable order of the rows of a matrix. It sorts by each column in turn, from the last."""
    count, columns = rows.shape
    if is_open(columns) or columns > _MAX_UNIQUE_COLUMNS:
        raise NotGeneral(f"it compares slices of {columns} elements, and the limit is {_MAX_UNIQUE_COLUMNS}")
    order = indexed([count], "int32", lambda at: at[0])
    for column in reversed(range(columns)):
        order = picked(order, 0, sorted_indices(picked(values.row(rows, column, 1), 0, order), 0, count))
    return order


@op("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> list[Value]:
    source, along = (_flat(x), 0) if axis is None else (x, axis_of(axis, len(x.shape)))
    count, others = source.shape[along], values.replaced(range(len(source.shape)), along)
    rows = reshape(values.transpose(source, [along, *others]), (count, math.prod(source.shape[n] for n in others)))
    order = _lexical_order(rows)

    def differs(at: list[Scalar], read: Reader, read_order: Reader) -> Scalar:
        return at[0].eq(0) | read(read_order(at[0]), at[1]).ne(read(read_order(at[0] - 1), at[1]))

    is_new = values.reduce(indexed(rows.shape, "bool", differs, rows, order), [1], "max")
    starts = marked_positions(is_new)
    (kinds,) = starts.shape

    def length(at: list[Scalar], read: Reader) -> Scalar:
        return select(at[0] + 1 < kinds, read(at[0] + 1), count) - read(at[0])

    firsts, lengths = picked(order, 0, starts), indexed([kinds], "int32", length, starts)
    kind = values.pointwise(lambda total: total - 1, cumulative_sum(cast(is_new, "int32"), 0))
    inverse = picked(kind, 0, sorted_indices(order, 0, count))
    if not sorted:
        by_first = sorted_indices(firsts, 0, kinds)
        firsts, lengths = picked(firsts, 0, by_first), picked(lengths, 0, by_first)
        inverse = picked(sorted_indices(by_first, 0, kinds), 0, inverse)
    return [taken(source, firsts, along), *(cast(each, "int64") for each in (firsts, inverse, lengths))]


def _single(operand: Value | None, default: float, dtype: str) -> Value:
    if operand is None or not size_of(operand):
        return np.array([default], dtype)
    check(size_of(operand) == 1, f"needs one number, not {list(operand.shape)}")
    return reshape(operand, [1])


def _edges(box: list[Scalar], is_centred: bool) -> list[Scalar]:
    """Returns the lower edges of a box, then the upper ones."""
    if is_centred:
        return [box[axis] + sign * box[axis + 2] for sign in (-0.5, 0.5) for axis in (0, 1)]
    return [pick(box[axis], box[axis + 2]) for pick in (s.minimum, s.maximum) for axis in (0, 1)]


@op("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most_for_a_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: int = 0,
) -> Value:
    check_rank(scores, "scores", 3, 3)
    batch, classes, count = scores.shape
    check_shape(boxes, "boxes", (batch, count, 4))
    most = _single(most_for_a_class, 0, "int64")
    if not size_of(scores) or values.number_in(most) == 0:
        return values.full((0, 3), 0, "int64")
    rows = reshape(scores, (batch * classes, count))
    order = sorted_indices(rows, 1, count, descending=True)

    def edge(at: list[Scalar], read: Reader, read_order: Reader) -> Scalar:
        found = _edges([read(at[0] // classes, read_order(at[0], at[2]), n) for n in range(4)], bool(center_point_box))
        return select(at[1] < 2, select(at[1].eq(0), *found[:2]), select(at[1].eq(2), *found[2:]))

    if score_threshold is None or not size_of(score_threshold):
        candidates = values.full(rows.shape[:1], most_of(count), "int32")
    else:
        passes = values.pointwise(
            lambda x, least: x > least, rows, _single(score_threshold, 0, "float32"), dtype="int32"
        )
        candidates = values.reduce(passes, [1], "add")
    operands = (
        indexed((batch * classes, 4, count), "float32", edge, boxes, order),
        candidates,
        values.pointwise(lambda limit: s.clip(limit, 0, most_of(count)), most, dtype="int32"),
        _single(iou_threshold, 0, "float32"),
    )
    kept = marked_positions(tensors.build("nn.suppress", rows.shape, "int32", list(map(values.tensor, operands))))

    def index(at: list[Scalar], read_kept: Reader, read_order: Reader) -> Scalar:
        row, rank = read_kept(at[0]) / count, read_kept(at[0]) % count
        return select(at[1].eq(0), row / classes, select(at[1].eq(1), row % classes, read_order(row, rank)))

    return indexed((*kept.shape, 3), "int64", index, kept, order)
