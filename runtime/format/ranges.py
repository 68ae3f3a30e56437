"""Turns the ranges in a caller's shapes into symbols, and chooses ranges for a model that was given none."""

import keyword
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from texelc.runtime.common.errors import InputError
from texelc.runtime.format import feeds
from texelc.runtime.format.layouts import MAX_ELEMENTS, Shape
from texelc.runtime.format.plan import Plan, Request, Signature
from texelc.runtime.sizes.dim import Dim, Size, is_open, symbol

GROWTH = 8
"""A plan that is made unasked serves sizes up to this many times the greatest so far."""
LEAST_BOUNDS = 16, 512
"""It also serves at least so much along an axis that has had one size so far, and along one that has had several."""


def with_symbols(signature: Signature, shapes: Mapping[str, Any]) -> dict[str, Any]:
    """Replaces each range by a formula. The axes that the model gives one name share a symbol."""
    symbols: dict[tuple, Size] = {}
    names: set[str] = set()

    def formula(name: str, axis: int, declared: object, given: range) -> Size:
        if not given or given.step < 1 or given.start < 0 or given[-1] > MAX_ELEMENTS:
            raise InputError(f'axis {axis} of "{name}" is given {given}, but needs some sizes, from least to greatest')
        key = (declared, given) if isinstance(declared, str) else (name, axis)
        if key not in symbols:
            label = declared if isinstance(declared, str) else f"{name}_{axis}"
            label = re.sub(r"\W+", "_", label, flags=re.ASCII)[:40]
            label = f"_{label}" if label[0].isdigit() else label
            while label in names or keyword.iskeyword(label) or label.startswith("stretch"):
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
    return feeds.complete_shapes(signature, with_symbols(signature, given))


def generous(signature: Signature, seen: Sequence[Mapping[str, Shape]], request: Request) -> Iterator[Request]:
    """Yields requests for open shapes around those `seen` that serve those of `request`, the most general first.

    The first opens every axis that the model leaves open, and the second only those that have had several sizes.
    """
    wide, narrow = (_opened(signature, seen, request, every_axis) for every_axis in (True, False))
    yield from (wide, narrow) if wide.shapes != narrow.shapes else (wide,)


def _opened(signature: Signature, seen: Sequence[Mapping[str, Shape]], request: Request, every_axis: bool) -> Request:
    shapes: dict[str, Any] = {}
    for port in signature.inputs:
        if port.name in request.shapes:
            sizes = zip(request.shapes[port.name], *(each[port.name] for each in seen), strict=True)
            shapes[port.name] = [
                _around(set(each))
                if len(set(each)) > 1 or (every_axis and not (port.shape and isinstance(port.shape[axis], int)))
                else each[0]
                for axis, each in enumerate(sizes)
            ]
    shapes = with_symbols(signature, shapes | {name: request.shapes[name] for name in request.values})
    pairs = (pair for name, shape in shapes.items() for pair in zip(shape, request.shapes[name], strict=True))
    example = {each.name: value for size, value in pairs if isinstance(size, Dim) for each in size.symbols}
    return Request(shapes, request.values, request.layouts, example)


def _around(sizes: set[int]) -> range:
    bound = max(LEAST_BOUNDS[len(sizes) > 1], 1 << (GROWTH * max(sizes) - 1).bit_length())
    return range(min(1, *sizes), min(bound, MAX_ELEMENTS) + 1)


def of_inputs(plan: Plan) -> dict[str, tuple[int | range, ...]]:
    """Returns the shapes of the inputs that have open sizes, in the form that `shapes` takes."""
    ports = (port for port in plan.inputs if is_open(*port.shape))
    return {port.name: tuple(feeds.range_of(n) if is_open(n) else n for n in port.shape) for port in ports}
