"""Sequences and optional values. Lengths and positions must be known at compile time."""

import itertools
import operator
from typing import Any

import numpy as np

from texelc.compiler.importer.lowering import values
from texelc.compiler.importer.lowering.containers import Absent, Listed
from texelc.compiler.importer.lowering.registry import Site, axis_of, check, number, numbers, op
from texelc.compiler.importer.lowering.values import Value
from texelc.compiler.importer.reading.nodes import Graph


def _items(sequence: object) -> tuple[Value, ...]:
    check(isinstance(sequence, Listed), "needs a sequence")
    return sequence.items  # type: ignore[attr-defined]


def _listed(items: Any) -> Listed:
    check(all(isinstance(each, Value) for each in items), "a sequence holds only tensors")
    check(len(set(map(values.dtype_of, items))) <= 1, "the tensors of a sequence must have one type")
    return Listed(tuple(items))


def _position(sequence: Listed, position: Value | None, may_end: bool = False) -> int:
    """Returns the position from the start. The default is the last one allowed."""
    count = len(_items(sequence))
    index = count - (not may_end) if position is None else operator.index(number(position))
    check(-count <= index < count + may_end, f"the position {index} is out of range for a sequence of {count}")
    return index + count * (index < 0)


@op("SequenceEmpty", "SequenceConstruct")
def construct(*items: Value, dtype: int = 1) -> Listed:
    return _listed(items)


@op("SequenceInsert")
def insert(sequence: Listed, item: Value, position: Value | None = None) -> Listed:
    index = _position(sequence, position, may_end=True)
    return _listed((*sequence.items[:index], item, *sequence.items[index:]))


@op("SequenceErase")
def erase(sequence: Listed, position: Value | None = None) -> Listed:
    return _listed(values.replaced(_items(sequence), _position(sequence, position)))


@op("SequenceAt")
def at(sequence: Listed, position: Value) -> Value:
    return _items(sequence)[_position(sequence, position)]


@op("SequenceLength")
def length(sequence: Listed) -> Value:
    return np.array(len(_items(sequence)), np.int64)


@op("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1, site: Site) -> Listed:
    along = axis_of(axis, len(x.shape))
    total = x.shape[along]
    if split is not None and split.shape:
        sizes = numbers(split)
        check(sum(sizes) == total and all(size >= 0 for size in sizes), f"cannot split {total} elements into {sizes}")
        bounds = list(itertools.accumulate(sizes, initial=0))
    else:
        step = 1 if split is None else number(split)
        check(step > 0, "the parts must have a positive size")
        site.reserve(-(-operator.index(total) // step), 1)
        bounds = [*range(0, total, step), total]
    if split is None and not keepdims:
        return _listed([values.row(x, start, along) for start in bounds[:-1]])
    return _listed([values.part(x, along, *pair) for pair in itertools.pairwise(bounds)])


@op("ConcatFromSequence")
def concat_from_sequence(sequence: Listed, *, axis: int, new_axis: int = 0) -> Value:
    check(items := _items(sequence), "cannot join an empty sequence")
    return (values.stack if new_axis else values.concat)(items, axis_of(axis, len(items[0].shape) + bool(new_axis)))


@op("SequenceMap")
def sequence_map(sequence: Listed, *others: Listed | Value, body: Graph, site: Site) -> list[Listed]:
    site.reserve(count := len(_items(sequence)), body)
    columns = [each.items if isinstance(each, Listed) else (each,) * count for each in (sequence, *others)]
    check({len(each) for each in columns} == {count}, "the sequences differ in length")
    turns = [site.run(body, operands) for operands in zip(*columns, strict=True)]
    return [_listed([results[number] for results in turns]) for number in range(len(body.outputs))]


@op("Optional")
def optional(x: Any = None, *, type: object = None) -> Any:
    return Absent() if x is None else x


@op("OptionalHasElement")
def has_element(x: Any = None) -> Value:
    return np.array(x is not None and not isinstance(x, Absent))


@op("OptionalGetElement")
def get_element(x: Any) -> Any:
    check(not isinstance(x, Absent), "the optional value holds nothing")
    return x
