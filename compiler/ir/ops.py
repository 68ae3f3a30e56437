"""Questions about tensor ops that several passes and the kernels ask."""

import functools
from collections.abc import Iterator
from math import prod

from texelc.compiler.builder.index import row_major_strides
from texelc.compiler.ir import traits
from texelc.compiler.ir.module import body_of
from texelc.compiler.ir.tensors import AxisMap
from texelc.compiler.ir.traits import Traits
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.custom import definition_of
from texelc.dialects.size import is_size
from texelc.dialects.types import shape_of
from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.sizes.dim import Size, upper

GENERIC = "linalg.generic"
CUSTOM = "nn.custom"
RESULT = "nn.result"
CHECK = "nn.check"
RECOMPUTE = "texelc.recompute"
"""Marks an op that is worth computing again wherever it is read, whatever it costs. Such a norm is no anchor."""
PACKED = "texelc.packed"
"""Marks an op whose matrices are stored in panels of so many columns. With 1, they are stored row by row."""
STORED = "texelc.stored"
"""Marks an op that is not to be computed where it is read, however little it costs."""
PAIR = 2
"""A gate joins so many neighbouring columns into one."""
MAX_RECOMPUTE_COST = 6
"""How many scalar ops a dispatch may compute again each time it reads an element."""

_FREE = (".yield", ".constant")
_CHEAP = ("add", "sub", "mul", "max", "min", "neg", "ext", "trunc", "sitofp", "uitofp", "cmp", "select", "bitcast")


def name_of(op: ir.OpView | ir.Block) -> str:
    """An op's name. The owner of a block argument has none."""
    return "" if isinstance(op, ir.Block) else op.operation.name


def producer(value: ir.Value | float, name: str) -> ir.OpView | None:
    """The op that defines `value`, if it has this name."""
    return value.owner if isinstance(value, ir.Value) and name_of(value.owner) == name else None


def users(value: ir.Value) -> list[ir.OpView]:
    return list(dict.fromkeys(use.owner for use in value.uses))


def nested(op: ir.OpView) -> Iterator[ir.OpView]:
    """The ops in an op's regions, at any depth."""
    for region in op.regions:
        for block in region.blocks:
            for inner in block.operations:
                yield inner
                if inner.regions:
                    yield from nested(inner)


def outermost(op: ir.OpView) -> ir.OpView:
    """Returns the op of a function's own block that is this one, or holds it."""
    while name_of(parent := op.parent.opview) != "func.func":
        op = parent
    return op


def sizes_in(op: ir.OpView) -> list[Size]:
    """Returns the sizes in the results and attributes of an op, and of all ops in it."""
    found: list[Size] = []

    def note(each: ir.Operation) -> ir.WalkResult:
        found.extend(size for result in each.results for size in shape_of(result))
        found.extend(get(each, name) for name in ("value", "length") if is_size(each, name))
        return ir.WalkResult.ADVANCE

    op.operation.walk(note)
    return found


def body_names(op: ir.OpView) -> list[str]:
    """What an op's body computes."""
    return [name for inner in nested(op) if not (name := name_of(inner)).endswith(_FREE)]


def gathered(op: ir.OpView) -> list[ir.Value]:
    """The tensors that an op's body reads at positions of its own choosing."""
    return [inner.operands[0] for inner in nested(op) if name_of(inner) in ("tensor.extract", "nn.operand")]


def tensor_inputs(op: ir.OpView) -> list[ir.Value]:
    """The tensors whose elements an op reads."""
    values = dict.fromkeys([*op.operands, *gathered(op)])
    return [v for v in values if isinstance(v.type, ir.RankedTensorType) and not producer(v, "tensor.empty")]


@functools.cache
def _axis_map(attribute: ir.Attribute) -> AxisMap:
    def loop(result: ir.AffineExpr) -> int | None:
        if isinstance(result, ir.AffineDimExpr):
            return result.position
        if isinstance(result, ir.AffineConstantExpr) and result.value == 0:
            return None
        raise UnsupportedError(f"the indexing map {attribute} does more than permute and broadcast")

    return tuple(loop(result) for result in attribute.value.results)


def axis_maps(op: ir.OpView) -> list[AxisMap]:
    """For each operand of a `linalg.generic`, the loop that indexes each of its axes. The output is last."""
    return [_axis_map(attribute) for attribute in op.attributes["indexing_maps"]]


def is_reduction(op: ir.OpView) -> bool:
    return name_of(op) == GENERIC and len(op.attributes["iterator_types"]) > len(shape_of(op.result))


def traits_of(op: ir.OpView) -> Traits:
    if name_of(op) == "nn.norm" and RECOMPUTE in op.attributes:
        return traits.MAP
    return traits.BY_NAME.get(name_of(op)) or (traits.REDUCE if is_reduction(op) else traits.MAP)


def is_anchor(op: ir.OpView) -> bool:
    """Tells whether an op needs a schedule of its own. The others are computed wherever an element is read."""
    return traits_of(op) is not traits.MAP


def only_moves(op: ir.OpView | ir.Block) -> bool:
    """Tells whether each element of an op's result is an element of its one input, unchanged."""
    if name_of(op) != GENERIC:
        return name_of(op) in ("nn.reshape", "tensor.extract_slice")
    return len(op.operands) == 2 and not is_reduction(op) and yielded(op) == body_of(op).arguments[0]


def is_pointwise(op: ir.OpView) -> bool:
    """Tells whether an op reads each operand of its own shape in place, and nothing at positions of its choosing."""
    if name_of(op) != GENERIC or is_reduction(op) or gathered(op) or "scf.for" in body_names(op):
        return False
    *maps, output = axis_maps(op)
    return all(
        axes == output for value, axes in zip(op.operands, maps, strict=False) if shape_of(value) == shape_of(op.result)
    )


def is_crop(op: ir.OpView | ir.Block) -> bool:
    """Tells whether an op is a slice that skips no element between its ends."""
    return name_of(op) == "tensor.extract_slice" and set(get(op, "static_strides")) == {1}


def parity(op: ir.OpView | ir.Block) -> int | None:
    """Returns 0 for a slice that takes all even columns of a tensor, 1 for all odd ones, and else None."""
    if name_of(op) != "tensor.extract_slice":
        return None
    (*rows, columns), (*starts, first) = shape_of(op.result), get(op, "static_offsets")
    is_half = shape_of(op.operands[0]) == (*rows, PAIR * columns) and not any(starts)
    return first if is_half and get(op, "static_strides") == (*[1] * len(rows), PAIR) else None


def only_widens(op: ir.OpView | ir.Block) -> bool:
    """Tells whether each element of an op's result is an element of its one input, as a wider float."""
    if name_of(op) != GENERIC or len(op.operands) != 2 or is_reduction(op):
        return False
    cast = producer(yielded(op), "arith.extf")
    return cast is not None and cast.operands[0] == body_of(op).arguments[0]


def origin(value: ir.Value) -> ir.Value:
    """Returns the tensor whose elements `value` holds, perhaps moved or widened."""
    while only_moves(value.owner) or only_widens(value.owner):
        value = value.owner.operands[0]
    return value


def elements(value: ir.Value) -> int:
    return prod(shape_of(value))


def _cost(scalar_op: ir.OpView) -> int:
    if name_of(scalar_op) == "nn.expression" and (cost := definition_of(scalar_op).cost) is not None:
        return cost
    return 1 if name_of(scalar_op).removeprefix("arith.").startswith(_CHEAP) else MAX_RECOMPUTE_COST + 1


def recompute_cost(op: ir.OpView) -> int:
    """Of computing an element again. Beyond the limit unless it is a little arithmetic on one large input."""
    if RECOMPUTE in op.attributes:
        return 0
    costs = [_cost(inner) for inner in nested(op) if not name_of(inner).endswith(_FREE)]
    large = [value for value in tensor_inputs(op) if elements(value) == elements(op.result)]
    return sum(costs) if name_of(op) == GENERIC and len(large) <= 1 else MAX_RECOMPUTE_COST + 1


def scalar_constant(value: ir.Value) -> float | None:
    op = producer(value, "arith.constant")
    return None if op is None else get(op, "value")


def yielded(op: ir.OpView) -> ir.Value:
    """The value with which an op's body ends."""
    return body_of(op).operations[-1].operands[0]


def _loop_of(index: ir.Value) -> int | None:
    """Returns the loop whose position an index is, unless that lies outside a tensor."""
    while (clamp := producer(index, "arith.maxsi") or producer(index, "arith.minsi")) is not None:
        index = clamp.operands[0]
    return None if (position := producer(index, "linalg.index")) is None else get(position, "dim")


def _gathered_axis(op: ir.OpView, tensor: ir.Value, loop: int | None) -> int | None:
    """Returns the axis of a tensor that a body reads in step with a loop. Smaller tensors are tables, and have none."""
    tensors = gathered(op)
    if loop is None or not tensors or tensor != max(tensors, key=lambda each: upper(elements(each))):
        return None
    reads = (each for each in nested(op) if name_of(each) == "tensor.extract" and each.operands[0] == tensor)
    by_axis = zip(*(map(_loop_of, list(each.operands)[1:]) for each in reads), strict=True)
    return next((axis for axis, loops in enumerate(by_axis) if set(loops) == {loop}), None)


def follow_axis(op: ir.OpView, source: ir.Value, target: ir.Value, axis: int, whole: int = 1) -> int | None:
    """The axis of `target` that advances with `axis` of `source`. One is the op's result, the other an operand.

    Across a reshape, both axes must be equally long or multiples of `whole`.
    """
    name = name_of(op)
    if name == CUSTOM:
        return None
    if name == GENERIC:
        maps = dict(zip([*list(op.operands)[:-1], op.result], axis_maps(op), strict=True))
        if source not in maps or target not in maps:
            return _gathered_axis(op, target, maps[source][axis]) if source == op.result else None
        loop = maps[source][axis]
        return maps[target].index(loop) if loop is not None and loop in maps[target] else None
    before, after = shape_of(source), shape_of(target)
    if name != "nn.reshape":
        return axis if len(before) == len(after) else None
    stride, size = row_major_strides(before)[axis], before[axis]
    for other, (other_stride, other_size) in enumerate(zip(row_major_strides(after), after, strict=True)):
        aligned = size == other_size or size % whole == other_size % whole == 0
        if stride == other_stride and min(upper(size), upper(other_size)) > 1 and aligned:
            return other
    return None
