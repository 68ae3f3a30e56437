"""The typical value of each symbol: what heuristics choose for. No result may depend on it."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from texelc.runtime.sizes.dim import Dim, Size

_values: ContextVar[Mapping[str, int] | None] = ContextVar("typical sizes", default=None)
_is_estimating: ContextVar[bool] = ContextVar("estimating", default=False)


def typical(size: Size) -> int:
    """Returns a size at the values of `assuming`. A symbol that has none is in the middle of its range."""
    if not isinstance(size, Dim):
        return size
    values = _values.get() or {}
    return size.at({each.name: values.get(each.name, each.middle) for each in size.symbols})


@contextmanager
def assuming(values: Mapping[str, int]) -> Iterator[None]:
    token = _values.set(values)
    try:
        yield
    finally:
        _values.reset(token)


@contextmanager
def estimating(is_on: bool = True) -> Iterator[None]:
    """Inside, the types of the IR read as if every size were typical. So nothing may be built there."""
    token = _is_estimating.set(is_on)
    try:
        yield
    finally:
        _is_estimating.reset(token)


is_estimating = _is_estimating.get
