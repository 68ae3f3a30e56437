"""Keeps large folded constants from one specialisation to the next, so they are computed and hashed once."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

_SMALL = 1024


def _same(lhs: Any, rhs: Any) -> bool:
    if lhs is rhs:
        return True
    comparable = isinstance(lhs, np.ndarray) and isinstance(rhs, np.ndarray) and lhs.size <= _SMALL
    return comparable and (lhs.shape, lhs.dtype) == (rhs.shape, rhs.dtype) and lhs.tobytes() == rhs.tobytes()


class Memo:
    """The latest results of each node that took and gave only constants."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, tuple[Sequence[Any], Sequence[Any]]] = {}

    def recall(self, node: Hashable, operands: Sequence[Any]) -> Sequence[Any] | None:
        entry = self._entries.get(node)
        return entry[1] if entry and all(map(_same, entry[0], operands)) else None

    def offer(self, node: Hashable, operands: Sequence[Any], results: Sequence[Any]) -> None:
        values = [value for value in (*operands, *results) if value is not None]
        if all(isinstance(value, np.ndarray) for value in values) and any(v.size > _SMALL for v in values):
            self._entries[node] = operands, results
