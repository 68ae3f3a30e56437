"""Makes the launch of a chain: the table that tells its kernel which members to run, and on what."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from texelc.compiler.builder.rounding import ceil_div
from texelc.compiler.chains.dispatcher import BUFFERS, MAX_MEMBERS
from texelc.compiler.emit.arguments import Places
from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import PassError
from texelc.compiler.ir.launches import FAMILY, GRID_OPERANDS, JOINS_WAVE, MEMBERS, grid_of, kernel_name
from texelc.compiler.ir.module import body_of
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.runtime.format import plan
from texelc.runtime.sizes.dim import Size

_COUNTER = plan.Weight("counters", 260, writable=True)
_NULL = plan.Weight("null", 0)
WEIGHTS: dict[str, Callable[[], np.ndarray]] = {
    _COUNTER.key: lambda: np.zeros(_COUNTER.size, np.uint8),
    _NULL.key: lambda: np.zeros(0, np.uint8),
}
"""The launches of chains add these to a plan."""


def _entry(whole: plan.Argument, offset: Size, buffers: dict[plan.Argument, int]) -> int:
    """Returns what the table holds for an argument, and adds the buffer that it points into to `buffers`."""
    return whole.value if isinstance(whole, plan.Scalar) else offset * BUFFERS + buffers.setdefault(whole, len(buffers))


def chain_launch(
    launches: Sequence[ir.OpView],
    places: Places,
    functions: Mapping[str, ir.OpView],
    numbers: Mapping[str, int],
) -> plan.Launch:
    """`functions` and `numbers` hold each kernel's IR and its place in the plan, by name."""
    family = get(launches[0], FAMILY)
    members = get(functions[family], MEMBERS, {}) if family in functions else {}
    if any(get(op, FAMILY) != family or kernel_name(op) not in members.get("kernels", ()) for op in launches):
        raise PassError(launches[0], f"a chain must be launches of the members of one {FAMILY}")
    _, table, *slots = body_of(functions[family]).arguments
    buffers: dict[plan.Argument, int] = {}
    entries: list[int] = []
    end = awaited = 0
    for op in launches:
        member, groups = members["kernels"].index(kernel_name(op)), grid_of(op)[0]
        awaited = awaited if get(op, JOINS_WAVE) else end
        end += ceil_div(groups, members["together"][member])
        operands = (_entry(*places.in_whole(value), buffers) for value in list(op.operands)[GRID_OPERANDS:])
        row = [awaited * MAX_MEMBERS + member, end, groups, *operands]
        entries += row + [0] * (members["row"] - len(row))
    if len(entries) > ops.elements(table) or len(buffers) > len(slots):
        raise PassError(launches[0], "a chain has more stages or buffers than its kernel takes")
    entries += [0] * (ops.elements(table) - len(entries))
    sizes = (get(functions[name], "known_block_size")[0] for name in members["kernels"])
    items = max(size * together for size, together in zip(sizes, members["together"], strict=True))
    passed = _COUNTER, plan.Table(tuple(entries)), *buffers, *[_NULL] * (len(slots) - len(buffers))
    return plan.Launch(numbers[family], passed, (end * items,), (items,))
