"""Chooses the ranges of a general plan that is made unasked, from the shapes that a model has met."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from texelc.runtime.format.layouts import MAX_ELEMENTS, Shape
from texelc.runtime.format.ranges import LONGEST_CACHE, with_symbols
from texelc.runtime.format.request import Request
from texelc.runtime.format.signature import Signature
from texelc.runtime.sizes.dim import Dim

GROWTH = 8
"""A plan that is made unasked serves sizes up to this many times the greatest so far."""
LEAST_BOUNDS = 16, 512
"""It also serves at least so much along an axis that has had one size so far, and along one that has had several."""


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


def requests_around(signature: Signature, seen: Sequence[Mapping[str, Shape]], request: Request) -> Iterator[Request]:
    """Yields requests for open shapes around those `seen` that serve those of `request`, the most general first.

    The first opens every axis that the model leaves open, and the next only those that have had several sizes. The
    last leaves little room, for a model whose tensors would otherwise be too large.
    """
    # A decoder is sure to meet many lengths, and seldom another batch.
    decodes = any(each.grows for each in signature.state)
    first = _Room(LONGEST_CACHE, LONGEST_CACHE, GROWTH // 2, 1) if decodes else _Room(*LEAST_BOUNDS, GROWTH)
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
