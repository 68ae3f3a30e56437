"""The program of a family of kernels, and the launch of each chain of them.

Work-groups are numbered through all the stages of a chain. One counter holds how many have finished: each waits until
that reaches the first of its own stage, and the last of all returns it to zero. This cannot deadlock, since the device
starts work-groups in the order of their numbers.

The driver charges for each argument, so a launch passes each buffer once, and one table for all the rest. That has a
row for each stage: its member, the work-group at which it ends, and its arguments.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from texelc.compiler.emit.opencl import Printed, Stage, with_helpers
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.launches import CHAIN, FAMILY, MAX_REGISTERS, kernel_name
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.runtime.format import plan

_COUNTER = plan.Weight("counter", 4, writable=True)
_NULL = plan.Weight("null", 0)
WEIGHTS: dict[str, Callable[[], np.ndarray]] = {
    _COUNTER.key: lambda: np.zeros(1, np.uint32),
    _NULL.key: lambda: np.zeros(0, np.uint8),
}
"""Those that the launches of chains add."""
_BUFFERS = 256
"""In the table, a pointer is its offset times this, plus the number of its buffer."""


class _Chain:
    """The table's entries for the arguments of each launch, and the buffers that they point into."""

    def __init__(self, first: int, launches: Sequence[tuple[str, plan.Launch]]) -> None:
        self.first, self.launches = first, launches
        self.buffers: dict[plan.Argument, int] = {}
        self.entries = [list(map(self._entry, launch.arguments)) for _, launch in launches]

    def _entry(self, argument: plan.Argument) -> int:
        if isinstance(argument, plan.Scalar):
            return argument.value
        whole, offset = argument, 0
        if isinstance(argument, plan.Slice):
            whole, offset = plan.WholeArena(argument.arena), argument.offset
        return offset * _BUFFERS + self.buffers.setdefault(whole, len(self.buffers))


class _Family:
    def __init__(self, members: dict[str, Stage], chains: Sequence[_Chain]) -> None:
        self._members = members
        self._items = max(stage.items for stage in members.values())
        self._buffers = max(len(chain.buffers) for chain in chains)
        self._rows = max(len(chain.launches) for chain in chains)
        self._width = max(len(entries) for chain in chains for entries in chain.entries)
        self.local_memory = max(8 * self._buffers, *(stage.local_memory for stage in members.values()))

    def _body(self) -> Iterator[str]:
        names = ["member", "end", *(f"a{number}" for number in range(self._width))]
        yield f"__local char pool[{self.local_memory}] __attribute__((aligned(128)));"
        yield "__global char* __local* buffers = (__global char* __local*)pool;  // until a member starts"
        yield f"if (get_local_id(0) == 0) {{ {' '.join(f'buffers[{n}] = b{n};' for n in range(self._buffers))} }}"
        yield "const int group = get_group_id(0);"
        yield f"int start, member, end = 0; ulong {', '.join(names[2:])};"
        for row in range(self._rows):
            moves = " ".join(f"{name} = table.at[{at}];" for at, name in enumerate(names, row * len(names)))
            yield f"{'if (group >= end) ' * (row > 0)}{{ start = end; {moves} }}"
        yield "barrier(CLK_LOCAL_MEM_FENCE);"
        yield "switch (member) {"
        for number, stage in enumerate(self._members.values()):
            pointers = [f"p{n}" for n in range(len(stage.elements))]
            arguments = ["group - start", "pool", *pointers, *names[2 + len(pointers) :][: stage.integers]]
            yield f"  case {number}: {{"
            yield from (f"    POINTER({type_}, p{n}, a{n});" for n, type_ in enumerate(stage.elements))
            yield f"    ptx_enter(done, start, {stage.items});"
            yield f"    member{number}({', '.join(arguments)});"
            yield "  } break;"
        yield "}"
        yield "ptx_leave(done);"

    def kernel(self, functions: dict[str, ir.OpView]) -> plan.Kernel:
        parameters = ["__global uint* done", "Table table", *(f"__global char* b{n}" for n in range(self._buffers))]
        lines = [
            "#define get_group_id(dimension) group",
            *(f"__attribute__((always_inline)) void member{n}{s.text}" for n, s in enumerate(self._members.values())),
            "#undef get_group_id",
            f"#define POINTER(T, p, a) __global T* p = (__global T*)(buffers[a % {_BUFFERS}] + a / {_BUFFERS})",
            f"typedef struct {{ ulong at[{self._rows * (2 + self._width)}]; }} Table;",
            # It requires no size of work-group, since the driver would then ignore the limit on registers.
            "__kernel void chain(\n    " + ",\n    ".join(parameters) + ") {",
            *(f"  {line}" for line in self._body()),
            "}\n",
        ]
        members = [functions[name] for name in self._members]
        source = with_helpers("\n".join(lines), members)
        return plan.Kernel("chain", source, max_registers=get(members[0], MAX_REGISTERS, 0))

    def launch(self, kernel: int, chain: _Chain) -> plan.Chain:
        table, end = np.zeros((self._rows, 2 + self._width), np.int64), 0
        for row, (name, launch), entries in zip(table, chain.launches, chain.entries, strict=False):
            end += launch.global_size[0] // self._members[name].items
            row[: 2 + len(entries)] = list(self._members).index(name), end, *entries
        padding = [_NULL] * (self._buffers - len(chain.buffers))
        arguments = _COUNTER, plan.Table(tuple(table.ravel().tolist())), *chain.buffers, *padding
        launch = plan.Launch(kernel, arguments, (end * self._items,), (self._items,))
        return plan.Chain(chain.first, len(chain.launches), launch)


@dataclass(frozen=True)
class Chained:
    kernels: tuple[plan.Kernel, ...]
    """In the plan, they follow the printed ones."""
    chains: tuple[plan.Chain, ...]
    local_memory: int


def _by_family(steps: dict[ir.OpView, plan.Step], functions: dict[str, ir.OpView]) -> list[list[_Chain]]:
    families: dict[int, list[_Chain]] = {}
    for number, group in groupby(enumerate(steps), lambda entry: get(entry[1], CHAIN)):
        if number is None:
            continue
        positions, chained = zip(*group, strict=True)
        launches = [(kernel_name(op), step) for op in chained if isinstance(step := steps[op], plan.Launch)]
        family, *others = {get(functions[name], FAMILY) for name, _ in launches} or [None]
        if family is None or others or len(launches) < len(chained):
            raise PassError(chained[0], f"a chain must be launches of kernels with the same {FAMILY}")
        families.setdefault(family, []).append(_Chain(positions[0], launches))
    return list(families.values())


def emit_chains(
    steps: dict[ir.OpView, plan.Step], functions: dict[str, ir.OpView], printed: dict[str, Printed]
) -> Chained:
    families, chains = [], []
    for kernel, found in enumerate(_by_family(steps, functions), len(printed)):
        members = {name: stage for chain in found for name, _ in chain.launches if (stage := printed[name].stage)}
        families.append(_Family(members, found))
        chains += [families[-1].launch(kernel, chain) for chain in found]
    return Chained(
        tuple(family.kernel(functions) for family in families),
        tuple(sorted(chains, key=lambda chain: chain.first)),
        max((family.local_memory for family in families), default=0),
    )
