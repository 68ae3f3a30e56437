"""How the tensors of a state lie in memory, and which of their axes is the batch."""

from texelc.runtime.format.plan import Carried, Signature


def stored_order(carried: Carried, rank: int) -> tuple[int, ...]:
    """Returns the axes of a tensor from the outermost in memory to the innermost."""
    outermost = carried.axis if carried.grows else None
    return tuple(sorted(range(rank), key=lambda axis: axis != outermost))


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
