"""What a tuning record is keyed by, and how the records in a module choose a config."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.ir.module import StoredRecord
from texelc.compiler.kernels.selection import Choice, from_fields, schedules_for
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of
from texelc.dialects.typical import typical
from texelc.runtime.format.target import Target

NEIGHBOURHOOD = 1.0
"""How far a neighbour may be: the sum, over the sizes, of how often one must be doubled or halved."""


@dataclass(frozen=True)
class Problem:
    """What decides a kernel's best config. Dispatches that differ only in their pointwise work share one."""

    family: str
    """The anchor, and the type and space of its operands and its result."""
    sizes: tuple[int, ...]

    @staticmethod
    def of(dispatch: Dispatch, target: Target) -> "Problem":
        def storage(memory: ir.Value | None) -> str:
            if memory is None:
                return "fused"
            return dtype_of(memory) + (":texture" if mem.layout_of(memory).is_texture else "")

        schedule = schedules_for(dispatch, target)[-1]
        operands = [] if dispatch.anchor is None else list(dispatch.anchor.operands)[:2]
        memories = [*map(dispatch.argument_of, operands), dispatch.output]
        return Problem(
            " ".join([dispatch.traits.kind, schedule.name, *map(storage, memories)]),
            tuple(map(typical, schedule.sizes)),
        )

    def distance(self, other: "Problem") -> float:
        if self.family != other.family or len(self.sizes) != len(other.sizes):
            return math.inf
        return sum(abs(math.log2(own / theirs)) for own, theirs in zip(self.sizes, other.sizes, strict=True))


def recorded_choice(
    records: Sequence[StoredRecord], dispatch: Dispatch, target: Target, may_borrow: bool
) -> Choice | None:
    """Returns the config of this problem, or else that of the nearest close neighbour whose config is valid for it."""
    problem, reach = Problem.of(dispatch, target), NEIGHBOURHOOD * may_borrow
    distances = [(problem.distance(Problem(record.family, record.sizes)), record) for record in records]
    for _, record in sorted((each for each in distances if each[0] <= reach), key=lambda each: each[0]):
        if not isinstance(choice := from_fields(dispatch, target, dict(record.config)), str):
            return choice
    return None
