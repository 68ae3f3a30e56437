"""The instructions that multiply small matrices, as records. A target has those that its features name.

To add one, write its record here, its feature in `runtime/format/target.py` and its row in `emit/matrix_units.py`.

A record speaks in the terms of a layer: `lhs` holds activations, and `rhs` weights. Where the hardware suits the
transposed product better, the printer's row swaps the two. Then a work-item ends with neighbouring channels of one
pixel, and can store them at once. In a product of bytes, two bytes take the place of each half.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod
from typing import Any, Literal

from texelc.compiler.builder.rounding import powers
from texelc.runtime.format.target import Target, UnitLimits

TERMS = 16
"""A matrix unit adds this many products of halves to each result."""
HALVES = 8
"""The halves in 16 bytes, which is the widest load or copy."""


@dataclass(frozen=True)
class Fragment:
    """The elements of one operand that each work-item of a sub-group holds."""

    size: int
    place: Callable[[Any, int], tuple[Any, Any]]
    """It takes the numbers of a work-item and of an element. It gives the element's row and term for `lhs`, its column
    and term for `rhs`, and its row and column for the result."""
    in_words: bool = True
    """The instruction takes two neighbouring elements in each 32-bit word."""

    def run(self, axis: int) -> int:
        """Returns how many consecutive elements are neighbours along an axis, up to the widest load."""

        def is_run(length: int) -> bool:
            steps = ((self.place(0, at - at % length), self.place(0, at), at % length) for at in range(self.size))
            return all(to[axis] - start[axis] == step and to[1 - axis] == start[1 - axis] for start, to, step in steps)

        return max(filter(is_run, powers(1, min(self.size, HALVES))))

    def neighbours(self, axis: int) -> list[list[int]]:
        """Groups the elements into vectors that lie along an axis, whatever their order in the fragment."""
        order = sorted(range(self.size), key=lambda at: (self.place(0, at)[1 - axis], self.place(0, at)[axis]))
        run = replace(self, place=lambda member, at: self.place(member, order[at])).run(axis)
        return [order[at : at + run] for at in range(0, self.size, run)]


@dataclass(frozen=True)
class MatrixUnit:
    name: str
    """The name of its schedules, of its costs and of its row in the printer."""
    features: tuple[str, ...]
    """A target needs all of these."""
    lanes: int
    """The work-items that run one instruction together."""
    rows: int
    columns: int
    lhs: Fragment
    rhs: Fragment
    result: Fragment
    speedup: float
    """Its multiply-adds in a cycle over those of the GPU's plain fp32 lanes, by its maker's peak figures."""
    source: Literal["rows", "ldmatrix", "blocks", "panels", "global"] = "rows"
    """Where operands lie, and how they reach the instruction:

    - "rows": each work-item loads its elements from rows in local memory.
    - "ldmatrix": the same rows, through NVIDIA's instruction of that name.
    - "blocks": a fragment is contiguous in local memory, and `rhs` comes through Intel's block read.
    - "panels": the instruction reads local memory by itself, beside the work-items that start it.
    - "global": a product loads from global memory, since the GPU has no faster one.
    """
    stored: int = HALVES
    """A work-item stores results in vectors of this many columns."""
    limits: tuple[int, int] | None = None
    """The registers of a work-item and the work-items of a compute unit, if the printer's row changes those."""

    def __post_init__(self) -> None:
        shapes = {self.lhs: (self.rows, TERMS), self.rhs: (self.columns, TERMS), self.result: (self.rows, self.columns)}
        for fragment, shape in shapes.items():
            places = {fragment.place(*each) for each in product(range(self.lanes), range(fragment.size))}
            if places != set(product(*map(range, shape))):
                raise ValueError(f'a fragment of the matrix unit "{self.name}" does not cover its matrix')

    @property
    def reads_panels(self) -> bool:
        return self.source == "panels"

    @property
    def span(self) -> int:
        """The columns in which each work-item has one vector to store."""
        return self.columns * self.stored // self.result.run(1)

    @cached_property
    def row_masks(self) -> list[int]:
        """The bits of a work-item's number that tell apart those with a share of the same row of results."""
        return [mask for mask in powers(1, self.lanes // 2) if self.result.place(mask, 0)[0] == 0]


_MMA_LHS = Fragment(8, lambda i, e: (i // 32 * 16 + i % 32 // 4 + e // 2 % 2 * 8, i % 4 * 2 + e % 2 + e // 4 * 8))
_MMA_RHS = Fragment(4, lambda i, e: (i % 32 // 4, i % 4 * 2 + e % 2 + e // 2 * 8))
_MMA_RESULT = Fragment(4, lambda i, e: (i // 32 * 16 + i % 32 // 4 + e // 2 * 8, i % 4 * 2 + e % 2))
_PTX = "ptx_mma", "ptx_async_copy", "ptx_shuffle"

WGMMA = MatrixUnit(
    "wgmma",
    ("ptx_wgmma", *_PTX),
    lanes=128,
    rows=64,
    columns=8,
    lhs=_MMA_LHS,
    rhs=_MMA_RHS,
    result=_MMA_RESULT,
    speedup=16,
    source="panels",
)
MMA = MatrixUnit(
    "mma",
    _PTX,
    lanes=32,
    rows=16,
    columns=8,
    lhs=_MMA_LHS,
    rhs=_MMA_RHS,
    result=_MMA_RESULT,
    speedup=8,
    source="ldmatrix",
)
DPAS_16 = MatrixUnit(
    "dpas16",
    ("intel_dpas_16",),
    lanes=16,
    rows=16,
    columns=8,
    lhs=Fragment(16, lambda i, e: (i, e)),
    rhs=Fragment(8, lambda i, e: (e, i), in_words=False),
    result=Fragment(8, lambda i, e: (i, e)),
    speedup=8,
    source="blocks",
    limits=(256, 512),
)
DPAS_8 = MatrixUnit(
    "dpas8",
    ("intel_dpas_8",),
    lanes=8,
    rows=8,
    columns=8,
    lhs=Fragment(16, lambda i, e: (i, e)),
    rhs=Fragment(16, lambda i, e: (e // 2, i * 2 + e % 2)),
    result=Fragment(8, lambda i, e: (i, e)),
    speedup=8,
    source="blocks",
    limits=(256, 256),
)
WMMA_GFX11 = MatrixUnit(
    "wmma11",
    ("amd_wmma_gfx11", "amd_swizzle"),
    lanes=32,
    rows=16,
    columns=16,
    lhs=Fragment(16, lambda i, e: (i % 16, e)),
    # The hardware deals even results to one half of a wave and odd ones to the other, so the columns go in interleaved.
    rhs=Fragment(16, lambda i, e: (i % 2 * 8 + i % 16 // 2, e)),
    result=Fragment(8, lambda i, e: (i % 16, i // 16 * 8 + e)),
    speedup=4,
)
WMMA_GFX12 = MatrixUnit(
    "wmma12",
    ("amd_wmma_gfx12", "amd_swizzle"),
    lanes=32,
    rows=16,
    columns=16,
    lhs=Fragment(8, lambda i, e: (i % 16, i // 16 * 8 + e)),
    rhs=Fragment(8, lambda i, e: (i % 16, i // 16 * 8 + e)),
    result=Fragment(8, lambda i, e: (i % 16, i // 16 * 8 + e)),
    speedup=8,
)
# Arm's instruction multiplies 4×4 by 4×4, with one element in each work-item. The printer's row issues sixteen.
MMUL = MatrixUnit(
    "mmul",
    ("arm_mmul", "khr_shuffle"),
    lanes=16,
    rows=4,
    columns=16,
    lhs=Fragment(4, lambda i, e: (i // 4, i % 4 * 4 + e)),
    rhs=Fragment(16, lambda i, e: (i % 4 * 4 + e // 4, i // 4 * 4 + e % 4)),
    result=Fragment(4, lambda i, e: (i // 4, i % 4 * 4 + e)),
    speedup=2,
    source="global",
    stored=4,
)

UNITS = WGMMA, MMA, DPAS_16, DPAS_8, WMMA_GFX12, WMMA_GFX11, MMUL
"""Where a target has several, the better comes first."""


def units_of(target: Target) -> list[MatrixUnit]:
    return [unit for unit in UNITS if target.has(*unit.features)]


def unit_gflops(target: Target) -> float:
    """Returns the peak speed of a target's first matrix unit."""
    return target.gflops * units_of(target)[0].speedup


def limits_for(target: Target, unit: MatrixUnit | None) -> UnitLimits:
    """Returns what a compute unit holds of the kernels that use a matrix unit."""
    if unit is None or unit.limits is None:
        return target.unit
    return replace(target.unit, registers_per_item=unit.limits[0], items=unit.limits[1], registers=prod(unit.limits))
