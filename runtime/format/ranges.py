"""Turns the ranges in a caller's shapes into symbols."""

import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

from texelc.runtime.common.errors import InputError
from texelc.runtime.format import feeds
from texelc.runtime.format.layouts import MAX_ELEMENTS, Shape
from texelc.runtime.format.plan import BATCHED, Plan
from texelc.runtime.format.signature import Signature
from texelc.runtime.sizes.dim import Size, is_open, symbol, upper
from texelc.runtime.sizes.formulas import dims_in

COMPUTED = "computed"
"""This starts the name of each symbol that depends on data."""
LONGEST_CACHE = 4096
"""A cache that is given no range may grow to at least so many rows."""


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
    most = max([LONGEST_CACHE, *(upper(size) for size in dims_in(shapes))])
    declared = {each.name: each for each in signature.inputs}
    caches: dict[object, Size] = {}
    for each in signature.state:
        if each.input not in shapes and feeds.known_shape(declared[each.input], symbols) is None:
            first = feeds.first_shape(signature, each, shapes)
            name = "" if each.axis is None else (declared[each.input].shape or ())[each.axis] or "past"
            rows = caches.setdefault(name, symbol(f"rows{len(caches)}_", 0, most))
            shapes[each.input] = tuple(rows if axis == each.axis else size for axis, size in enumerate(first))
    return feeds.complete_shapes(signature, shapes)


def of_inputs(plan: Plan) -> dict[str, tuple[int | range, ...]]:
    """Returns the shapes of the inputs that have open sizes, in the form that `shapes` takes."""
    ports = (port for port in plan.inputs if is_open(*port.shape))
    return {port.name: tuple(feeds.range_of(n) if is_open(n) else n for n in port.shape) for port in ports}
