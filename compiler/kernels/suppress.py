"""Non-maximum suppression. A work-group takes a row, and goes through its boxes in order.

Each box that is still marked clears the marks of the later ones that it overlaps. Every vector of marks has one owner
among the work-items, which tells the others through local memory.
"""

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from texelc.compiler.builder.control import branch_on, fold, narrow, repeat, when
from texelc.compiler.builder.index import Index, lane, variable, within
from texelc.compiler.builder.rounding import ceil_div, powers
from texelc.compiler.builder.values import Val, across_lanes, apply, as_val, constant, exactly, maximum, minimum, select
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.schedule import Schedule


@dataclass(frozen=True)
class SuppressConfig:
    vector: int = 1
    items: int = 1


def _area(box: Sequence[Val]) -> Val:
    return exactly("arith.mulf", box[2] - box[0], box[3] - box[1])


def _shared(one: Sequence[Val], other: Sequence[Val]) -> tuple[list[Val], Val]:
    """Returns the box that two boxes share, and whether there is one."""
    low = [apply("arith.maxnumf", other[axis], one[axis]) for axis in (0, 1)]
    high = [apply("arith.minnumf", other[axis], one[axis]) for axis in (2, 3)]
    return low + high, (high[0] > low[0]) & (high[1] > low[1])


class Suppress(Schedule[SuppressConfig]):
    name = "suppress"
    Config = SuppressConfig
    kinds = ("suppress",)

    def choices(self) -> Mapping[str, Sequence[int]]:
        return {"vector": powers(1, self.widest), "items": self.work_groups()}

    def is_risky(self, config: SuppressConfig) -> bool:
        return self.on_cpu and config.items > 1

    def default(self) -> SuppressConfig:
        return SuppressConfig(self.widest, 1) if self.on_cpu else SuppressConfig(1, min(256, self.work_groups()[-1]))

    def local_elements(self, config: SuppressConfig) -> int:
        return 2

    def build(self, kernel: Kernel, config: SuppressConfig) -> None:
        boxes, candidates, limit, threshold = map(kernel.view, self.anchor.operands)
        (rows, count), vector, items, marks = self.shape, config.vector, config.items, kernel.output
        row, item = kernel.launch(rows, items)
        wanted = minimum(maximum(candidates.load([row]), 0).cast("index"), count)
        taking_part, stride = variable(wanted, 0, count), vector * items
        most, bound = limit.load([Index()]), threshold.load([Index()])
        told = kernel.local(2, "int32") if items > 1 else None

        def own(turn: Index) -> Index:
            return (turn * items + item) * vector + lane(vector)

        def box(at: Index) -> list[Val]:
            return [boxes.load([row, Index() + edge, at]) for edge in range(4)]

        def clear_after(number: Index) -> list[Val]:
            chosen, first = box(number), number // stride

            def compare(turn: Index) -> None:
                at = own(first + turn)
                shared, touches = _shared(chosen, other := box(at))

                def clear() -> list[Val]:
                    area = _area(shared)
                    share = exactly("arith.divf", area, _area(chosen) + _area(other) - area)
                    is_beaten = touches & (share > bound) & (as_val(at) > as_val(number))
                    marks.store([row, at], select(is_beaten, constant(0, "int32"), marks.load([row, at])), [])
                    return []

                branch_on(across_lanes(operator.or_, touches.cast("int32")).ne(0), [], clear)  # Few boxes touch.

            repeat(narrow((taking_part + (stride - 1)) // stride - first, 0, ceil_div(count, stride)), compare)
            return []

        def consider(number: Index, carried: list[Val]) -> list[Val]:
            (kept,), owner = carried, number // vector % items
            with when(within([owner - item], [1])):
                mark = select(kept < most, marks.load([row, number]), 0)
                marks.store([row, number], mark, [])
                if told is not None:  # The two places take turns, so that one barrier is enough.
                    told[number % 2] = mark
            if told is not None:
                kernel.barrier()
                mark = told[number % 2]
            branch_on(mark.ne(0), [], lambda: clear_after(number))
            return [kept + mark]

        repeat(
            ceil_div(count, stride),
            lambda turn: marks.store([row, own(turn)], (as_val(own(turn)) < wanted).cast("int32"), []),
        )
        fold(taking_part, [constant(0, "int32")], consider)
