"""Turns the ranges in a caller's shapes into symbols, and chooses ranges for a model that was given none."""

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from texelc.runtime.common.errors import InputError
from texelc.runtime.format import feeds
from texelc.runtime.format.layouts import MAX_ELEMENTS, Shape
from texelc.runtime.format.plan import BATCHED, Plan, Request, Signature
from texelc.runtime.sizes.dim import Dim, Size, is_open, symbol, upper
from texelc.runtime.sizes.formulas import dims_in

COMPUTED = "computed"
"""This starts the name of each symbol that depends on data."""
GROWTH = 8
"""A plan that is made unasked serves sizes up to this many times the greatest so far."""
LEAST_BOUNDS = 16, 512
"""It also serves at least so much along an axis that has had one size so far, and along one that has had several."""
CACHE_ROWS = 4096
"""A cache that is given no range may grow to at least so many rows."""


@dataclass(frozen=True)
class _Room:
    """Says how far a plan that is made unasked reaches beyond the sizes so far."""

    unvaried: int
    """An axis that has had one size gets at least this bound. With 0, it stays fixed."""
    varied: int
    growth: int
    fixed_axes: int = 0
    """So many leading axes stay fixed until they vary."""

    def around(self, axis: int, sizes: set[int]) -> int | range:
        least = self.varied if len(sizes) > 1 else self.unvaried * (axis >= self.fixed_axes)
        if not least:
            return min(sizes)
        bound = max(least, 1 << (self.growth * max(1, *sizes) - 1).bit_length())
        return range(min(1, *sizes), min(bound, MAX_ELEMENTS) + 1)


def with_symbols(
    signature: Signature, shapes: Mapping[str, Any], seen: Sequence[Mapping[str, Shape]] = ()
) -> dict[str, Any]:
    """Replaces each range by a formula. Axes of one name and range share a symbol, unless they differ in `seen`."""
    symbols: dict[tuple, Size] = {}
    names: set[str] = set()

    def formula(name: str, axis: int, declared: object, given: range) -> Size:
        if not given or given.step < 1 or given.start < 0 or given[-1] > MAX_ELEMENTS:
            raise InputError(f'axis {axis} of "{name}" is given {given}, but needs some sizes, from least to greatest')
        key = (declared, given, *(each[name][axis] for each in seen)) if isinstance(declared, str) else (name, axis)
        if key not in symbols:
            label = declared if isinstance(declared, str) else f"{name}_{axis}"
            label = re.sub(r"\W+", "_", label, flags=re.ASCII)[:40]
            label = f"_{label}" if label[0].isdigit() else label
            while label in names or keyword.iskeyword(label) or label.startswith(("stretch", COMPUTED, BATCHED)):
                label = f"_{label}"
            names.add(label)
            first, start = divmod(given.start, given.step)
            symbols[key] = given.step * symbol(label, first, first + len(given) - 1) + start
        return symbols[key]

    result = dict(shapes)
    for port in signature.inputs:
        if isinstance(shape := shapes.get(port.name), tuple | list):
            declared = dict(enumerate(port.shape or ()))
            result[port.name] = tuple(
                formula(port.name, axis, declared.get(axis), size) if isinstance(size, range) else size
                for axis, size in enumerate(shape)
            )
    return result


def completed(signature: Signature, given: Any) -> dict[str, Shape]:
    """Returns the shape of each input from those that a caller gave, which may hold ranges."""
    feeds.check_known(given, signature.inputs, "input")
    shapes = with_symbols(signature, given)
    symbols = feeds.check_shapes(signature, {name: feeds.as_shape(name, shape) for name, shape in shapes.items()})
    most = max([CACHE_ROWS, *(upper(size) for size in dims_in(shapes))])
    declared = {each.name: each for each in signature.inputs}
    caches: dict[object, Size] = {}
    for each in signature.state:
        if each.input not in shapes and feeds.known_shape(declared[each.input], symbols) is None:
            first = feeds.first_shape(signature, each, shapes)
            name = "" if each.axis is None else (declared[each.input].shape or ())[each.axis] or "past"
            rows = caches.setdefault(name, symbol(f"rows{len(caches)}_", 0, most))
            shapes[each.input] = tuple(rows if axis == each.axis else size for axis, size in enumerate(first))
    return feeds.complete_shapes(signature, shapes)


def generous(signature: Signature, seen: Sequence[Mapping[str, Shape]], request: Request) -> Iterator[Request]:
    """Yields requests for open shapes around those `seen` that serve those of `request`, the most general first.

    The first opens every axis that the model leaves open, and the next only those that have had several sizes. The
    last leaves little room, for a model whose tensors would otherwise be too large.
    """
    # A decoder is sure to meet many lengths, and seldom another batch.
    decodes = any(each.grows for each in signature.state)
    first = _Room(CACHE_ROWS, CACHE_ROWS, GROWTH // 2, 1) if decodes else _Room(*LEAST_BOUNDS, GROWTH)
    rooms = first, replace(first, unvaried=LEAST_BOUNDS[1] * decodes, varied=LEAST_BOUNDS[1]), _Room(0, 2, 2)
    tried = []
    for room in rooms:
        if (opened := _opened(signature, seen, request, room)).shapes not in tried and opened.example:
            tried.append(opened.shapes)
            yield opened


def _opened(signature: Signature, seen: Sequence[Mapping[str, Shape]], request: Request, room: _Room) -> Request:
    shapes: dict[str, Any] = {}
    for port in signature.inputs:
        if port.name in request.shapes:
            sizes = zip(request.shapes[port.name], *(each[port.name] for each in seen), strict=True)
            shapes[port.name] = [
                each[0] if port.shape and isinstance(port.shape[axis], int) else room.around(axis, set(each))
                for axis, each in enumerate(sizes)
            ]
    fixed = {name: request.shapes[name] for name in request.values}
    shapes = with_symbols(signature, shapes | fixed, [request.shapes, *seen])
    pairs = (pair for name, shape in shapes.items() for pair in zip(shape, request.shapes[name], strict=True))
    example = {each.name: value for size, value in pairs if isinstance(size, Dim) for each in size.symbols}
    return Request(shapes, request.values, request.layouts, example)


def of_inputs(plan: Plan) -> dict[str, tuple[int | range, ...]]:
    """Returns the shapes of the inputs that have open sizes, in the form that `shapes` takes."""
    ports = (port for port in plan.inputs if is_open(*port.shape))
    return {port.name: tuple(feeds.range_of(n) if is_open(n) else n for n in port.shape) for port in ports}
