"""Matching and replacing tensor ops in `@main`, and copying ops between functions."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeAlias

from texelc.compiler.ir import ops
from texelc.compiler.ir.diagnostics import fused_location, remark
from texelc.compiler.ir.module import body_of, main_of
from texelc.compiler.ir.program import blocks_in, is_of_host
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects import nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import shape_of
from texelc.runtime.sizes.dim import NotGeneral

Term: TypeAlias = Any
"""An operand of a pointwise op: a tensor, or a number in its body."""

MAX_SCALINGS = 4
"""A matcher looks through so many scalings or casts. Each op of a chain is matched, so no limit would be quadratic."""
MAX_SOURCES = 64
"""A tensor that comes from more ops than these is taken to vary along each axis."""


def arithmetic(value: Term) -> tuple[str, list[Term]]:
    """The name and operands of the one scalar op that makes `value` from broadcast tensors; else no name."""
    op = ops.producer(value, ops.GENERIC)
    if op is None or len(ops.body_names(op)) != 1 or ops.is_reduction(op):
        return "", []
    rank, scalar = len(shape_of(value)), ops.yielded(op).owner
    for axes in ops.axis_maps(op):
        if any(loop not in (None, axis) for axis, loop in enumerate(axes, rank - len(axes))):
            return "", []
    if isinstance(scalar, ir.Block):
        return "", []
    tensors = dict(zip(body_of(op).arguments, op.operands, strict=True))
    terms = [tensors[v] if v in tensors else ops.scalar_constant(v) for v in scalar.operands]
    return ("", []) if any(term is None for term in terms) else (ops.name_of(scalar), terms)


def operands_of(value: Term, name: str) -> list[list[Term]]:
    """The operands of `value` if it is this pointwise op, in each order that means the same."""
    op = ops.producer(value, ops.GENERIC)
    if op is None or ops.name_of(ops.yielded(op).owner) != name:  # most values fail this quick test
        return []
    found, terms = arithmetic(value)
    if found != name:
        return []
    return [terms, terms[::-1]] if name in ("arith.addf", "arith.mulf") else [terms]


def same(lhs: Term, rhs: Term) -> bool:
    return isinstance(lhs, ir.Value) and isinstance(rhs, ir.Value) and lhs == rhs


def unscaled(value: ir.Value, through: list[ir.OpView]) -> tuple[ir.Value, float]:
    """Returns `source` and `factor` with `value = source · factor`. The ops passed are added to `through`."""
    factor = 1.0
    for _ in range(MAX_SCALINGS):
        steps = [(x, c) for x, c in operands_of(value, "arith.mulf") if isinstance(c, float)]
        steps += [(x, 1 / c) for x, c in operands_of(value, "arith.divf") if isinstance(c, float) and c]
        if not steps or isinstance(steps[0][0], float) or shape_of(steps[0][0]) != shape_of(value):
            break
        through.append(value.owner)
        value, factor = steps[0][0], factor * steps[0][1]
    return value, factor


def uncast(value: Term) -> Term:
    """Returns what `value` was before any casts between float types."""
    for _ in range(MAX_SCALINGS):
        sources = [*operands_of(value, "arith.extf"), *operands_of(value, "arith.truncf")]
        if not sources or isinstance(sources[0][0], float) or shape_of(sources[0][0]) != shape_of(value):
            break
        value = sources[0][0]
    return value


def permutation(value: ir.Value) -> tuple[ir.Value, tuple[int, ...]] | None:
    """The source of `value` and its axis order, if it is a transpose."""
    op = ops.producer(value, ops.GENERIC)
    if op is None or len(op.operands) != 2 or ops.yielded(op) != body_of(op).arguments[0]:
        return None
    source, result = ops.axis_maps(op)
    if None in source or set(source) != set(result):
        return None
    return op.operands[0], tuple(source.index(loop) for loop in result)


def summed_axis(op: ir.OpView) -> int | None:
    """The axis, if `op` adds the elements along one axis of its one input to zero."""
    if len(op.operands) != 2 or not ops.is_reduction(op) or ops.body_names(op) != ["arith.addf"]:
        return None
    start = ops.producer(op.operands[1], ops.GENERIC)
    if start is None or ops.scalar_constant(ops.yielded(start)) != 0:
        return None
    source, kept = ops.axis_maps(op)
    summed = [axis for axis, loop in enumerate(source) if loop not in kept]
    in_order = tuple(loop for loop in source if loop in kept) == kept
    adds_both = set(ops.yielded(op).owner.operands) == set(body_of(op).arguments)
    return summed[0] if len(summed) == 1 and in_order and adds_both else None


def _sources(value: ir.Value, axis: int) -> list[tuple[ir.Value, int]] | None:
    """Returns the operands and their axes through which alone a tensor can vary along an axis, if that is known."""
    op = value.owner
    if ops.name_of(op) == "nn.reshape":
        before = ops.follow_axis(op, value, op.input, axis)
        is_same = before is not None and shape_of(op.input)[before] == shape_of(value)[axis]
        return [(op.input, before)] if before is not None and is_same else None
    if ops.name_of(op) != ops.GENERIC or ops.is_reduction(op):
        return None
    maps = ops.axis_maps(op)
    loop, indices = maps[-1][axis], (each for each in ops.nested(op) if ops.name_of(each) == "linalg.index")
    if any(get(each, "dim") == loop and ops.users(each.result) for each in indices):
        return None
    inputs = (pair for pair in zip(op.operands, maps, strict=True) if not ops.producer(pair[0], "tensor.empty"))
    return [(operand, at) for operand, axes in inputs for at, each in enumerate(axes) if each == loop]


def repeats(value: ir.Value, axis: int) -> bool:
    """Tells whether the ops that make a tensor prove it to be the same at each index of an axis."""
    pending = [(value, axis)]
    for _ in range(MAX_SOURCES):
        if not pending:
            return True
        if (sources := _sources(*pending.pop())) is None:
            return False
        pending += sources
    return False


def bias_of(matmul: ir.OpView) -> tuple[ir.OpView, Tensor] | None:
    """The matmul's only user and the constant row that it adds, if that is what it does."""
    user, *others = ops.users(matmul.result)
    for product, row in operands_of(user.result, "arith.addf") if not others and len(user.results) else []:
        is_row = isinstance(row, ir.Value) and nn.is_constant(row) and shape_of(row) == shape_of(matmul.rhs)[-1:]
        if is_row and same(product, matmul.result) and shape_of(user.result) == shape_of(product):
            return user, Tensor.of(row)
    return None


def has_one_user(value: ir.Value) -> bool:
    owners = (use.owner for use in value.uses)
    first = next(owners, None)
    return first is not None and all(owner == first for owner in owners)


@contextmanager
def replacing(op: ir.OpView, matched: Iterable[ir.OpView] = ()) -> Iterator[None]:
    """Builds before `op`, at the nodes of `op` and of all that was `matched`."""
    with ir.InsertionPoint(op), fused_location([*matched, op]):
        yield


def _offer(op: ir.OpView, pattern: Callable[[ir.OpView], Tensor | None]) -> Tensor | None:
    try:
        return pattern(op)
    except NotGeneral as error:
        remark(op, f"a rewrite is declined: {error}")
        return None


def rewrite(module: ir.Module, pattern: Callable[[ir.OpView], Tensor | None]) -> None:
    """Offers each op of `@main` to `pattern`, in order, and replaces it with what that returns."""
    block = body_of(main_of(module))
    for op in list(block.operations):
        if len(op.results) == 1 and (replacement := _offer(op, pattern)) is not None:
            op.result.replace_all_uses_with(replacement.value)
            op.erase()
    erase_unused(block)


def erase_unused(block: ir.Block) -> None:
    """The host's ops stay, since they give values to symbols."""
    for op in reversed(list(block.operations)):
        if is_of_host(op):
            for inner in blocks_in(op):
                erase_unused(inner)
        elif len(op.results) and all(next(iter(result.uses), None) is None for result in op.results):
            op.erase()


def copy_op(op: ir.OpView, copies: dict[ir.Value, ir.Value]) -> ir.OpView:
    """Clones `op` to the insertion point, reading `copies` in place of the values it used, and adds its results.

    The scalar constants and `tensor.empty` ops that it uses come along.
    """
    inner = list(ops.nested(op))
    for reader in (op, *inner):
        for value in reader.operands:
            is_helper = ops.name_of(value.owner) in ("arith.constant", "tensor.empty")
            if is_helper and value not in copies and value.owner not in inner:
                copies[value] = value.owner.clone().result
    clone = op.clone()
    for reader in (clone, *ops.nested(clone)):
        for position, value in enumerate(reader.operands):
            if value in copies:
                reader.operands[position] = copies[value]
    copies.update(zip(op.results, clone.results, strict=True))
    return clone
