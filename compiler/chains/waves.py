"""Finds the stages of a chain that need not wait for the one before them. Such neighbours make up a *wave*."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

from texelc.compiler.ir.launches import GRID_OPERANDS, is_written, kernel_name
from texelc.compiler.ir.module import body_of
from texelc.compiler.ir.rewriting import same
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.runtime.sizes.dim import lower


class _Use(NamedTuple):
    memory: ir.Value
    writes: bool


def _uses(launch: ir.OpView, kernel: ir.OpView) -> list[_Use]:
    """Constants do not count. Nor does the status buffer, whose words are only ever set."""
    pairs = zip(list(launch.operands)[GRID_OPERANDS:], body_of(kernel).arguments, strict=True)
    return [
        _Use(mem.whole_of(operand), is_written(argument))
        for operand, argument in pairs
        if isinstance(operand.type, ir.MemRefType) and not isinstance(operand.owner, mem.PackOp | mem.StatusOp)
    ]


def _ends_before(one: ir.OpView, other: ir.OpView) -> bool:
    return lower(get(other, "offset") - get(one, "offset") - get(one, mem.ROOM, one.size)) >= 0


def _may_overlap(first: ir.Value, second: ir.Value) -> bool:
    """Any two of a plan's inputs and outputs may, since the caller owns them."""
    one, other = first.owner, second.owner
    if not isinstance(one, mem.ViewOp) or not isinstance(other, mem.ViewOp):
        return isinstance(one, mem.ViewOp) == isinstance(other, mem.ViewOp)
    return same(one.arena, other.arena) and not _ends_before(one, other) and not _ends_before(other, one)


def joining_waves(chain: Sequence[ir.OpView], kernels: Mapping[str, ir.OpView]) -> Iterator[ir.OpView]:
    """Yields each launch that writes nothing that the wave before it uses, and uses nothing that it writes."""
    wave: list[_Use] = []
    for launch in chain:
        own = _uses(launch, kernels[kernel_name(launch)])
        pairs = ((one, other) for one, other in product(own, wave) if one.writes or other.writes)
        if not wave or any(_may_overlap(one.memory, other.memory) for one, other in pairs):
            wave = own
        else:
            wave += own
            yield launch
