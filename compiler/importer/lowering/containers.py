"""The values of a graph that are not tensors. Their structure is known at compile time, and no kernel sees them."""

from dataclasses import dataclass

from texelc.compiler.importer.lowering.values import Value


@dataclass(frozen=True, eq=False)
class Listed:
    """A sequence of tensors."""

    items: tuple[Value, ...]


class Absent:
    """An optional value that holds nothing. One that holds something is just that thing."""


Container = Listed | Absent
