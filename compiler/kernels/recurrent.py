"""All steps of an RNN, a GRU or an LSTM in one kernel. A work-group takes one direction of a few sequences.

At each step its work-items multiply the state by the recurrence, in slices of the sum, and then share out the cells.
The states never leave local memory, and the weights stay in the cache of the one core that reads them.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product

from texelc.compiler.builder.control import fold, narrow, repeat, when
from texelc.compiler.builder.index import Index, flatten, lane, unflatten, variable, within
from texelc.compiler.builder.rounding import aligned, ceil_div, power_above, powers
from texelc.compiler.builder.values import Val, apply, as_val, constant, multiply_add, select
from texelc.compiler.kernels.base.kernel import Kernel
from texelc.compiler.kernels.base.schedule import Schedule
from texelc.compiler.kernels.views.arrays import Array
from texelc.dialects.attributes import get
from texelc.dialects.layout import Layout
from texelc.dialects.nn import CELLS
from texelc.dialects.types import shape_of


@dataclass(frozen=True)
class RecurrentConfig:
    vector: int = 4
    rows: int = 1
    """A work-group takes so many sequences."""
    members: int = 1
    """So many work-items share out the columns."""
    slices: int = 1
    unroll: int = 4


def _sigmoid(x: Val) -> Val:
    return 1 / (1 + apply("math.exp", -x))


def _tanh(x: Val) -> Val:
    return apply("math.tanh", x)


class Recurrent(Schedule[RecurrentConfig]):
    name = "recurrent"
    Config = RecurrentConfig
    kinds = ("recurrent",)

    @property
    def sizes(self) -> tuple[int, ...]:
        return shape_of(self.anchor.weighted)

    @property
    def flops(self) -> int:
        steps, batch, ways, gates, hidden = self.sizes
        return 2 * steps * batch * ways * gates * hidden * hidden

    def choices(self) -> Mapping[str, Sequence[int]]:
        items = [1] if self.on_cpu else powers(1, self.target.max_work_group)
        vectors = powers(self.narrowest, max(self.widest, self.narrowest))
        return {"vector": vectors, "rows": [1, 2, 4], "members": items, "slices": items[:6], "unroll": [1, 2, 4, 8, 16]}

    def work_group(self, config: RecurrentConfig) -> int:
        return config.members * config.slices

    def local_elements(self, config: RecurrentConfig) -> int:
        gates, hidden = self.sizes[3:]
        return 0 if self.on_cpu else config.rows * (config.slices * gates + 2) * aligned(hidden, config.vector)

    def default(self) -> RecurrentConfig:
        _, batch, ways, _, hidden = self.sizes
        rows = max(n for n in (1, 2, 4) if n == 1 or ceil_div(batch, n) * ways >= self.target.compute_units)
        vector = self.vector_for(hidden)
        if self.on_cpu:
            return RecurrentConfig(vector, rows)
        most = self.target.max_work_group if self.target.kind == "desktop" else self.default_work_group()
        members = min(power_above(ceil_div(hidden, vector)), most)
        slices = powers(1, max(1, min(most // members, hidden // 8, 32)))
        candidates = (RecurrentConfig(vector, n, members, each) for n in powers(1, rows)[::-1] for each in slices[::-1])
        return next(filter(self.is_valid, candidates), RecurrentConfig(vector))

    def packing(self, config: RecurrentConfig) -> dict[int, Layout]:
        number = self.dispatch.reads.get(self.anchor.recurrence)
        if number is None or number not in self.dispatch.constants:
            return {}
        return {number: Layout(order=(0, 2, 3, 1), axis=2, block=config.vector * config.members)}

    def build(self, kernel: Kernel, config: RecurrentConfig) -> None:
        _Layer(self, kernel, config).build()


class _Layer:
    def __init__(self, schedule: Recurrent, kernel: Kernel, config: RecurrentConfig) -> None:
        self.kernel, self.config, self.dtype, anchor = kernel, config, schedule.dtype, schedule.anchor
        self.weighted, self.recurrence, self.bias, self.initial, self.lengths = map(kernel.view, anchor.operands)
        self.steps, batch, ways, self.gates, self.hidden = schedule.sizes
        self.cell, self.items = get(anchor, "cell"), schedule.work_group(config)
        group, self.item = kernel.launch(ways * ceil_div(batch, config.rows), self.items)
        tile, self.way = unflatten(group, [ceil_div(batch, config.rows), ways])
        self.first_row, self.is_backward = tile * config.rows, self.way + get(anchor, "backward")
        self.width = aligned(self.hidden, config.vector)
        array = kernel.private if schedule.on_cpu else kernel.local
        # The second of these is an LSTM's cell, or a GRU's state times its reset gate.
        self.states = [array(config.rows * self.width, self.dtype) for _ in range(2)]
        self.sums = array(config.slices * config.rows * self.gates * self.width, self.dtype)

    def wait(self) -> None:
        if self.items > 1:
            self.kernel.barrier()

    def dealt(self, count: int, own: Index, among: int, work: Callable[[Index], None]) -> None:
        """Calls `work` with each number below `count` that falls to the work-item `own`, among so many."""

        def turn(number: Index) -> None:
            with when(within([position := number * among + own], [count])):
                work(narrow(position, 0, count - 1))

        repeat(ceil_div(count, among), turn)

    def each_cell(self, work: Callable[[Index, Index], None]) -> None:
        """Calls `work` with each row of the work-group and each vector of columns, and then waits for all."""
        vector, grid = self.config.vector, [self.config.rows, self.width // self.config.vector]

        def cell(number: Index) -> None:
            row, column = unflatten(number, grid)
            work(row, column * vector + lane(vector))

        self.dealt(grid[0] * grid[1], self.item, self.items, cell)
        self.wait()

    def place(self, part: Index | int, row: Index | int, gate: int, column: Index) -> Index:
        return flatten([part, row, gate, column], [self.config.slices, self.config.rows, self.gates, self.width])

    def multiply(self, state: Array, gates: Sequence[int], step: Index) -> None:
        """Leaves the partial products of a state with some gates' weights in `sums`.

        Every other step goes through the weights backwards, and so starts with those that are still in the cache.
        """
        config, pairs = self.config, list(product(range(self.config.rows), gates))
        part, member = unflatten(self.item, [config.slices, config.members])
        turns, vectors = ceil_div(self.hidden, config.slices), self.width // config.vector

        def in_turn(number: Index, count: int) -> Index:
            return variable(select(as_val(step % 2).ne(0), count - 1 - number, number), 0, count - 1)

        def columns(number: Index) -> None:
            column = (in_turn(number, vectors) if self.items == 1 else number) * config.vector + lane(config.vector)

            def add(turn: Index, totals: list[Val]) -> list[Val]:
                depth = (turn if self.items == 1 else in_turn(turn, turns)) * config.slices + part
                inside = within([depth], [self.hidden])
                weights = {n: self.recurrence.masked([self.way, Index() + n, column, depth], inside) for n in gates}
                known = [state[row * self.width + depth % self.hidden] for row in range(config.rows)]
                return [
                    multiply_add(known[row], weights[n], total) for (row, n), total in zip(pairs, totals, strict=True)
                ]

            zeros = [constant(0, self.dtype, config.vector)] * len(pairs)
            for (row, gate), total in zip(pairs, fold(turns, zeros, add, config.unroll), strict=True):
                self.sums[self.place(part, row, gate, column)] = total

        self.dealt(vectors, member, config.members, columns)
        self.wait()

    def recalled(self, row: Index, gate: int, column: Index) -> Val:
        parts = [self.sums[self.place(part, row, gate, column)] for part in range(self.config.slices)]
        return functools.reduce(operator.add, parts)

    def step(self, number: Index) -> None:
        chosen = select(as_val(self.is_backward).ne(0), self.steps - 1 - number, number)
        time, (hidden, second) = variable(chosen, 0, self.steps - 1), self.states

        def fed(row: Index, gate: int, column: Index) -> Val:
            return self.weighted.load([time, self.first_row + row, self.way, Index() + gate, column])

        def reset(row: Index, column: Index) -> None:
            at = row * self.width + column
            second[at] = hidden[at] * _sigmoid(fed(row, 1, column) + self.recalled(row, 1, column))

        def update(row: Index, column: Index) -> None:
            at, totals = row * self.width + column, [fed(row, gate, column) for gate in range(self.gates)]
            recalled = [self.recalled(row, gate, column) for gate in range(self.gates)]
            is_live = self.lengths.load([self.first_row + row]) > time
            following = self.advanced(totals, recalled, [each[at] for each in self.states], column)
            for state, value in zip(self.states, following, strict=False):
                state[at] = select(is_live, value, state[at])
            self.kernel.store([time, self.way, self.first_row + row, column], select(is_live, following[0], 0))

        if self.cell == "gru_reset_first":
            self.multiply(hidden, [0, 1], number)
            self.each_cell(reset)
            self.multiply(second, [2], number)
        else:
            self.multiply(hidden, range(self.gates), number)
        self.each_cell(update)

    def advanced(self, fed: list[Val], recalled: list[Val], states: list[Val], column: Index) -> list[Val]:
        """Returns the next states, from each gate's share of the input and of the last state."""
        totals = list(map(operator.add, fed, recalled))
        if self.cell == "rnn":
            return [_tanh(totals[0])]
        if self.cell == "lstm":
            admit, show, forget = map(_sigmoid, totals[:3])
            cell = forget * states[1] + admit * _tanh(totals[3])
            return [show * _tanh(cell), cell]
        keep, memory = _sigmoid(totals[0]), recalled[2] + self.bias.load([self.way, column])
        memory = memory * _sigmoid(totals[1]) if self.cell == "gru" else memory
        return [(1 - keep) * _tanh(fed[2] + memory) + keep * states[0]]

    def build(self) -> None:
        count = CELLS[self.cell][1]

        def start(row: Index, column: Index) -> None:
            for number, state in enumerate(self.states):
                coords = [Index() + min(number, count - 1), self.way, self.first_row + row, column]
                state[row * self.width + column] = self.initial.load(coords)

        def finish(row: Index, column: Index) -> None:
            for number, state in enumerate(self.states[:count]):
                coords = [Index() + self.steps + number, self.way, self.first_row + row, column]
                self.kernel.store(coords, state[row * self.width + column])

        self.each_cell(start)
        repeat(self.steps, self.step, unroll=1)
        self.each_cell(finish)
