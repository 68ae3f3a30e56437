"""What the importer refuses before it allocates. Each limit lies well above what real models need."""

from collections.abc import Sequence
from math import prod

from texelc.dialects.types import Shape
from texelc.runtime.common.errors import ModelError, UnsupportedError
from texelc.runtime.format.layouts import MAX_ELEMENTS
from texelc.runtime.sizes.dim import Dim, NotGeneral, Size, upper

MAX_NODES = 200_000
"""Nodes in a model, once functions are expanded and loops unrolled."""
MAX_NESTING = 24
"""Subgraphs and function calls inside each other."""
MAX_STEPS = 4096
"""Turns of one loop that is unrolled."""
SHORT_LOOP = 32
"""A loop of more turns is unrolled only where it must be: if its states are not plain tensors, or sizes are pinned."""
MAX_OPEN_LOOP = 16_384
"""Nodes unrolled for a loop that only its condition ends, which may be never."""
MAX_RANK = 32
MAX_CAPACITY = 2**52
"""Elements of a tensor if all its open sizes were at their bounds. Offsets into memory must still fit in 64 bits."""
MAX_FOLDED = 2**22
"""Elements of a constant computed on the host, unless its operands are as large. The device computes more."""
FOLDING_BUDGET = 2**26
"""Elements that one import may compute on the host, beyond a few times the size of the model's weights."""
MAX_PINNED = 64
"""Elements of an input whose value may decide a shape or a branch."""


class TooWide(NotGeneral):
    """The bounds of a tensor's open sizes multiply past `MAX_CAPACITY`."""


def checked_shape(sizes: Sequence[int]) -> Shape:
    shape = tuple(size if isinstance(size, Dim) else int(size) for size in sizes)
    if len(shape) > MAX_RANK:
        raise UnsupportedError(f"a tensor has {len(shape)} axes, and the limit is {MAX_RANK}")
    if any(size < 0 for size in shape):
        raise ModelError(f"a tensor would have the negative shape {list(shape)}")
    if prod(filter(None, shape)) > MAX_ELEMENTS:
        raise UnsupportedError(f"a tensor of shape {list(shape)} is past the limit of {MAX_ELEMENTS} elements")
    if prod(upper(size) or 1 for size in shape) > MAX_CAPACITY:
        raise TooWide(f"the bounds of a tensor of shape {list(shape)} are too large to plan with")
    return shape


def most_of(size: Size) -> int:
    """Returns a number that the length of an axis never passes. The bounds of a product of sizes may be far larger."""
    return min(upper(size), MAX_ELEMENTS)


def check_nodes(count: int) -> None:
    if count > MAX_NODES:
        raise UnsupportedError(
            f"the model has more than {MAX_NODES} nodes, counting expanded functions and unrolled loops"
        )


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise UnsupportedError(f"subgraphs and functions nest more than {MAX_NESTING} deep, or are recursive")


def check_steps(steps: int) -> None:
    if steps > MAX_STEPS:
        raise UnsupportedError(f"{steps} steps are past the limit of {MAX_STEPS}: feed shorter sequences")
