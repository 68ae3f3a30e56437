"""Reads formulas from text, and finds and evaluates those inside larger values."""

import ast
import dataclasses
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar

from texelc.runtime.sizes.dim import Atom, Dim, NotGeneral, Size, Symbol, quotient, symbol

T = TypeVar("T")

_MAX_LENGTH = 20_000
_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: quotient}


def parse(text: str, names: Mapping[str, Size] | None = None) -> Size:
    """Reads what `text_of` writes, or a formula of `names` such as "past + new". Raises ValueError for other text."""

    def value(node: ast.expr) -> Size:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if names and name in names:
                return names[name]
            case ast.Subscript(ast.Name(name), ast.Slice(ast.Constant(int(low)), ast.Constant(int(high)), None)):
                if low <= high:
                    return symbol(name, low, high)
            case ast.UnaryOp(ast.USub(), operand):
                return -value(operand)
            case ast.BinOp(lhs, operation, rhs) if type(operation) in _OPERATORS:
                return _OPERATORS[type(operation)](value(lhs), value(rhs))
        raise SyntaxError

    try:
        if len(text) <= _MAX_LENGTH:
            return value(ast.parse(text.strip(), mode="eval").body)
    except (SyntaxError, RecursionError, MemoryError, ArithmeticError, NotGeneral):
        pass
    raise ValueError(f"{text!r:.60} is no formula of sizes")


def _parts(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, tuple | list):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else {}


def dims_in(value: object) -> Iterator[Dim]:
    """Yields each `Dim` in a value, at any depth of dataclasses, tuples, lists and dicts."""
    if isinstance(value, Dim):
        yield value
    elif not isinstance(value, int | str):
        for part in _parts(value).values():
            yield from dims_in(part)


def substituted(value: T, sizes: Mapping[str, Size]) -> T:
    """Returns a value in which each `Dim` is taken at `sizes`. A part that holds none stays the same object."""
    known: dict[str, Size] = {}

    def visit(item: Any) -> Any:
        if isinstance(item, Dim):
            if item.text not in known:
                known[item.text] = item.at(sizes)
            return known[item.text]
        if isinstance(item, int | str):
            return item
        parts = _parts(item)
        new = {key: visit(part) for key, part in parts.items()}
        if all(new[key] is part for key, part in parts.items()):
            return item
        if isinstance(item, tuple | list):
            return type(item)(new.values())
        return new if isinstance(item, Mapping) else dataclasses.replace(item, **new)

    return visit(value)


def spelled(size: Size, name: Callable[[Symbol], str], division: str) -> str:
    """Writes a size as an expression of Python or C. `division` formats a quotient from its dividend and divisor."""

    def atom_text(atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return name(atom)
        return division.format(*(spelled(each, name, division) for each in (atom.dividend, atom.divisor)))

    terms = size.terms if isinstance(size, Dim) else [((), size)]
    return " + ".join("*".join([*[str(n)] * (n != 1 or not atoms), *map(atom_text, atoms)]) for atoms, n in terms)


def evaluator(sizes: Iterable[Size]) -> Callable[[Mapping[str, int]], tuple[int, ...]]:
    """Returns a quick function from the values of the symbols to those of some sizes. It runs at each new shape."""
    items = (spelled(size, lambda each: f"values[{each.name!r}]", "(({}) // ({} or 1))") for size in sizes)
    return eval(f"lambda values: ({''.join(f'{item}, ' for item in items)})")  # It holds only numbers and lookups.
