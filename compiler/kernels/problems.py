"""What a tuning record is keyed by, and how the records in a module choose a config."""

import math
from dataclasses import dataclass

from texelc.compiler.ir.dispatch import Dispatch
from texelc.compiler.kernels.selection import schedules_for
from texelc.dialects import mem
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of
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
        return Problem(" ".join([dispatch.kind, schedule.name, *map(storage, memories)]), schedule.sizes)

    def distance(self, other: "Problem") -> float:
        if self.family != other.family or len(self.sizes) != len(other.sizes):
            return math.inf
        return sum(abs(math.log2(own / theirs)) for own, theirs in zip(self.sizes, other.sizes, strict=True))
