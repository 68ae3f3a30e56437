"""How the tensors of a state lie in memory, alone or in a pool, and which of their axes is the batch."""

from collections.abc import Sequence
from functools import cache

from texelc.runtime.format.layouts import Shape
from texelc.runtime.format.plan import BATCHED
from texelc.runtime.format.signature import Carried, Signature

MAX_STATES = 256
"""One run of a batched plan takes at most so many states."""
COUNT = f"{BATCHED}_states"


@cache
def stored_order(carried: Carried, rank: int) -> tuple[int, ...]:
    """Returns the axes of a tensor from the outermost in memory to the innermost."""
    outermost = carried.axis if carried.grows else None
    return tuple(sorted(range(rank), key=lambda axis: axis != outermost))


@cache
def line_axes(carried: Carried, rank: int) -> tuple[int, ...]:
    """Returns the axes that count a tensor's lines in a pool, the outermost first. Any other axis lies along a line."""
    order = stored_order(carried, rank)
    return order if order[-1:] == (carried.axis,) else order[:-1]


def line_width(carried: Carried, shape: Shape) -> int:
    """Returns the elements in each line of a tensor's pool."""
    order = stored_order(carried, len(shape))
    return 1 if order == line_axes(carried, len(shape)) else shape[order[-1]]


def kinds(state: Sequence[Carried]) -> list[int]:
    """Numbers the tensors of a state by how they change. Those of one kind take the same lines of their pools."""
    traits = [(each.axis, each.grows, each.recurs, bool(each.journal)) for each in state]
    distinct = list(dict.fromkeys(traits))
    return [distinct.index(each) for each in traits]


def lines_symbol(kind: int) -> str:
    """Returns the name of the number of lines in the pools of one kind."""
    return f"{BATCHED}_lines{kind}"


def batch_axes(signature: Signature) -> list[int | None] | None:
    """Returns the batch axis of each tensor of the state, or None if the declared shapes do not tell them.

    An open axis is the batch if it is named so, if it has the name of another input's axis, or if it has no name. A
    tensor with no open axis then belongs to the whole batch, and gets None. Where all sizes are fixed, the batch of a
    cache is its first axis, if that is as long as the first input's.
    """
    shapes = {each.name: each.shape or () for each in signature.inputs}
    given = [each.shape for each in signature.without_state().inputs if each.shape]
    names = {size for shape in given for size in shape if isinstance(size, str)}
    found: list[int | None] = []
    for carried in signature.state:
        sizes = enumerate(shapes[carried.input])
        unfixed = {axis: size for axis, size in sizes if axis != carried.axis and not isinstance(size, int)}
        named = [axis for axis, size in unfixed.items() if "batch" in str(size).lower()]
        axes = named or [axis for axis, size in unfixed.items() if size is None or size in names]
        if unfixed and len(axes) != 1:
            return None
        found.append(axes[0] if axes else None)
    if any(axis is not None for axis in found):
        return found

    def leads_with_batch(carried: Carried) -> bool:
        shape, is_cache = shapes[carried.input], not carried.recurs or bool(carried.journal)
        return is_cache and carried.axis != 0 and 1 < len(shape) <= 4 and shape[0] == given[0][0]

    return [0] * len(found) if given and all(map(leads_with_batch, signature.state)) else None
