"""The flow of a plan in parts: what the host does between the parts, where a size or a branch depends on data.

Tensors pass from part to part in numbered *slots*. The first slots are the model's inputs, and the next its outputs.
An action may give values to symbols, which the later parts take like those of the inputs' shapes.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from texelc.runtime.format.schema import stored_as
from texelc.runtime.sizes.dim import Size


@stored_as("run")
@dataclass(frozen=True)
class Run:
    """Runs one of the plan's parts, with a slot for each of its inputs and outputs."""

    part: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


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


@stored_as("branch")
@dataclass(frozen=True)
class Branch:
    """Takes the actions in `then` if `condition` is not 0, and else the others."""

    condition: Size
    then: tuple["Action", ...]
    otherwise: tuple["Action", ...]


@stored_as("loop")
@dataclass(frozen=True)
class Loop:
    """Repeats `body` while all of `conditions` are positive."""

    conditions: tuple[Size, ...]
    body: tuple["Action", ...]


Action = Run | Read | Assign | Require | Copy | Draw | Branch | Loop


def nested(actions: Iterable[Action]) -> Iterator[Action]:
    """Yields the actions in order, each branch or loop before those inside it."""
    for action in actions:
        yield action
        if isinstance(action, Branch | Loop):
            yield from nested(action.body if isinstance(action, Loop) else action.then + action.otherwise)


def targets_of(action: Action) -> tuple[Size, ...]:
    """Returns the sizes that an action gives values to."""
    return action.into if isinstance(action, Read) else (action.into,) if isinstance(action, Assign) else ()


def is_probe(actions: Iterable[Action]) -> bool:
    return any(isinstance(each, Read) and len(each.into) < each.count for each in nested(actions))


def node_of(origin: str) -> str:
    return origin.rpartition("#")[0]
