"""The steps in which the host deals with numbers and slots, where a size or a branch depends on data.

A step may give values to symbols, which later steps take like those of the inputs' shapes.
"""

from dataclasses import dataclass
from typing import Literal

from texelc.runtime.format.schema import stored_as
from texelc.runtime.sizes.dim import Size


@stored_as("read")
@dataclass(frozen=True)
class Read:
    """Waits for the integers in a slot, and gives each to one of `into`.

    Each of those is a symbol plus a constant, or else the one number that the plan serves. A plan with fewer of them
    than `count` is only a *probe*, which finds the numbers that the real plan is then compiled for.
    """

    slot: int
    dtype: Literal["int32", "int64"]
    count: int
    into: tuple[Size, ...]
    origin: str
    """It is the node's name, a "#" and a number. Each symbol has its own."""


@stored_as("assign")
@dataclass(frozen=True)
class Assign:
    """Gives the least or the greatest of some sizes to a symbol, as `Read` does."""

    into: Size
    choices: tuple[Size, ...]
    origin: str
    greatest: bool = False


@stored_as("require")
@dataclass(frozen=True)
class Require:
    """The plan serves only the runs in which `fact` is at least 0 here."""

    fact: Size
    origin: str


@stored_as("copy")
@dataclass(frozen=True)
class Copy:
    """Copies the first bytes of one slot to an offset in another, which keeps what it held before that offset."""

    source: int
    to: int
    size: Size
    offset: Size = 0


@stored_as("draw")
@dataclass(frozen=True)
class Draw:
    """Writes two 32-bit integers to a slot: the number of earlier draws, and one that differs in each process."""

    slot: int


def node_of(origin: str) -> str:
    return origin.rpartition("#")[0]
