"""Says for each kind of op how it runs on a batch of states, and gives each state what that would get alone."""

import itertools
import math
from collections.abc import Callable, Sequence
from math import prod
from typing import NoReturn

from texelc.compiler.batching.bodies import with_state_loop
from texelc.compiler.batching.padding import Padding
from texelc.compiler.batching.pools import Pool
from texelc.compiler.builder.index import Index
from texelc.compiler.builder.values import Val, as_val, select
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import node_name, remark
from texelc.compiler.ir.tensors import Tensor
from texelc.dialects.attributes import get, put
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, describe, dtype_of, shape_of
from texelc.runtime.common.errors import UnsupportedError
from texelc.runtime.sizes.dim import Size

_OWN_BATCH: dict[str, tuple[int | None, ...]] = {
    "nn.conv": (0, None, 0),
    "nn.expert_matmul": (0, None, 0, 0),
    "nn.pool": (0, 0),
    "nn.sort": (0, 0),
    "nn.merge": (0, 0),
    "nn.suppress": (0, 0, None, None, 0),
    "nn.recurrent": (1, None, None, 2, 0, 2),
}
"""The states join the batch that these ops have. It is this axis of each operand, and then of the result."""


def refuse(op: ir.OpView, reason: str) -> NoReturn:
    raise UnsupportedError(f'"{node_name(op)}" cannot run on a batch of states, since {reason}: run each state alone')


def _like(op: ir.OpView, shape: Shape, operands: Sequence[Tensor | None], name: str = "", **changes: object) -> Tensor:
    """Builds the same op on other operands."""
    kept = {each: get(op, each) for each in op.attributes if each != "operandSegmentSizes"}
    operands = [*operands, None] if ops.name_of(op) == "nn.expert_matmul" else operands  # Its links come later.
    return tensors.build(name or ops.name_of(op), shape, dtype_of(op.result), operands, **(kept | changes))


class Batcher:
    """It builds the batched form of each op that differs between states. The others stay as they are."""

    def __init__(self, padding: Padding, pools: Sequence[Pool]) -> None:
        self._padding, self._pools, self._states = padding, pools, padding.states
        self.batched: dict[ir.Value, Tensor] = {}
        self.written: dict[ir.Value, Tensor] = {}
        """This has the pool that stands for the result of each `nn.write_rows`."""

    def spread(self, value: ir.Value) -> Tensor:
        """Returns a tensor with an axis for the states, even if it is the same for all."""
        shape, dtype = describe(value.type)
        if value in self.batched:
            return self.batched[value]
        if ops.producer(value, "tensor.empty") is not None:
            return tensors.build("tensor.empty", (self._states, *shape), dtype)
        return tensors.pointwise(lambda x: x, Tensor.of(value), shape=(self._states, *shape))

    def _broadcastable(self, value: ir.Value, rank: int) -> Tensor:
        """Returns an operand of an op that broadcasts its operands to so many axes for each state."""
        if (tensor := self.batched.get(value)) is None:
            return Tensor.of(value)
        return tensors.reshape(tensor, (self._states, *[1] * (rank + 1 - len(tensor.shape)), *tensor.shape[1:]))

    def add(self, op: ir.OpView) -> None:
        name = ops.name_of(op)
        is_ragged = self._padding.is_ragged(*ops.sizes_in(op))
        differs = is_ragged or name == "nn.write_rows" or any(each in self.batched for each in ops.tensor_inputs(op))
        if not differs or name == "tensor.empty":
            return
        if not all(map(self._padding.covers, shape := shape_of(op.result))):
            refuse(op, f"its shape {list(shape)} can shrink as a state grows")
        rule = Batcher._joined if name in _OWN_BATCH else _RULES.get(name)
        if rule is None:
            refuse(op, "it is a custom op" if name == ops.CUSTOM else f"{name} has no form for several states")
        with ir.InsertionPoint(op), op.location:
            self.batched[op.result] = rule(self, op, (self._states, *shape))

    def _generic(self, op: ir.OpView, shape: Shape) -> Tensor:
        *inputs, output = op.operands
        operands = [self.batched.get(each) or Tensor.of(each) for each in inputs]
        *maps, kept = ops.axis_maps(op)
        for number, (each, axes) in enumerate(zip(inputs, maps, strict=True)):
            summed = [axis for axis, loop in enumerate(axes) if loop is not None and loop not in kept]
            if self._padding.is_ragged(*(shape_of(each)[axis] for axis in summed)):
                neutral = ops.scalar_constant(ops.yielded(output.owner))  # A reduction starts from its neutral element.
                if len(inputs) > 1 or neutral is None:
                    refuse(op, "it reduces along a state's length in a way of its own")
                operands[number] = self._padding.filled(operands[number], [1 + axis for axis in summed], neutral)
        if ops.is_reduction(op) and output not in self.batched and ops.name_of(output.owner) == ops.GENERIC:
            self.batched[output] = self._generic(output.owner, shape)
        return with_state_loop(op, operands, self.spread(output), self._padding, self.batched)

    def _reshape(self, op: ir.OpView, shape: Shape) -> Tensor:
        source, padding = self.batched[op.input], self._padding

        def outer_sizes(own: Shape) -> list[Size]:
            return [prod(own[:axis]) for axis, size in enumerate(own) if padding.is_ragged(size)]

        if outer_sizes(source.shape) == outer_sizes(shape):  # The padding then stays at the end of each ragged axis.
            return tensors.reshape(source, shape)

        def element(at: Sequence[Index]) -> Val:
            position = padding.flatten(at[0], at[1:], shape[1:])
            return source.at(at[0], *padding.unflatten(at[0], position, source.shape[1:]))

        return tensors.indexed(shape, source.dtype, element)

    def _slice(self, op: ir.OpView, shape: Shape) -> Tensor:
        starts, steps = (get(op, name) for name in ("static_offsets", "static_strides"))
        return tensors.extract(self.spread(op.operands[0]), (0, *starts), shape, (1, *steps))

    def _pad(self, op: ir.OpView, shape: Shape) -> Tensor:
        before, after = ((0, *get(op, name)) for name in ("static_low", "static_high"))
        number = ops.scalar_constant(ops.yielded(op)) or 0
        source = self._padding.filled(self.batched[op.operands[0]], [n for n, each in enumerate(after) if each], number)
        return tensors.pad(source, before, after, number)

    def _concat(self, op: ir.OpView, shape: Shape) -> Tensor:
        parts, axis = list(map(self.spread, op.operands)), get(op, "dim") + 1
        if not self._padding.is_ragged(*(lengths := [each.shape[axis] for each in parts[:-1]])):
            return tensors.concat(parts, axis)

        def element(at: Sequence[Index]) -> Val:
            value = parts[0].at(*at)
            for part, start in zip(parts[1:], itertools.accumulate(lengths), strict=True):
                place = as_val(at[axis]) - self._padding.own(start, at[0])
                value = select(place >= 0, part.at(*at[:axis], place, *at[axis + 1 :]), value)
            return value

        return tensors.indexed(shape, parts[0].dtype, element)

    def _matmul(self, op: ir.OpView, shape: Shape) -> Tensor:
        lhs, rhs = (self._broadcastable(each, len(shape) - 1) for each in op.operands)
        if self._padding.is_ragged(lhs.shape[-1]):
            remark(op, "each state pays for the longest in its batch: this product is part of no fused attention")
        return _like(op, shape, [self._padding.filled(lhs, [-1], 0), self._padding.filled(rhs, [-2], 0)])

    def _rows(self, op: ir.OpView, shape: Shape) -> Tensor:
        axis = get(op, "axis") + 1
        if ops.name_of(op) == "nn.norm" and self._padding.is_ragged(shape[axis]):
            refuse(op, "it normalises along a state's length")
        return _like(op, shape, [self._padding.filled(self.batched[op.input], [axis], -math.inf)], axis=axis)

    def _attention(self, op: ir.OpView, shape: Shape) -> Tensor:
        query, key, value, *rest = (self._broadcastable(each, len(shape) - 1) for each in op.operands)
        bias = next(iter(rest), None)
        for each in key, value:
            _read_in_place(each.value)
        if not self._padding.is_ragged(keys := key.shape[-2]):
            return _like(op, shape, [query, key, value, bias, None])
        lengths = tensors.indexed([self._states], "int32", lambda at: self._padding.own(keys, at[0]))
        put(lengths.value.owner, ops.RECOMPUTE, True)
        return _like(op, shape, [query, key, value, lengths, bias], "nn.ragged_attention")

    def _scatter(self, op: ir.OpView, shape: Shape) -> Tensor:
        source, positions, updates = map(self.spread, op.operands)
        return _like(op, shape, [source, self._padding.filled(positions, [-2], -1), updates])

    def _joined(self, op: ir.OpView, shape: Shape) -> Tensor:
        *axes, along = _OWN_BATCH[ops.name_of(op)]
        operands = []
        for value, axis in zip(op.operands, axes, strict=True):
            if self._padding.is_ragged(*shape_of(value)):
                refuse(op, "it works along a state's length")
            if axis is None and value in self.batched:
                refuse(op, "its weights differ from state to state")
            operands.append(Tensor.of(value) if axis is None else _merged(self.spread(value), axis))
        assert along is not None
        before, (own, *after) = shape[1 : 1 + along], shape[1 + along :]
        result = _like(op, (*before, self._states * own, *after), operands)
        apart = tensors.reshape(result, (*before, self._states, own, *after))
        return tensors.transpose(apart, (along, *(axis for axis in range(len(shape)) if axis != along)))

    def _write_rows(self, op: ir.OpView, shape: Shape) -> Tensor:
        pool, axis = self._pools[get(op, "state")], get(op, "axis")
        if self._padding.is_ragged(*shape_of(op.rows)):
            refuse(op, "the number of rows that it writes follows a state's length")
        if not pool.has_lines_along(axis, len(shape) - 1):
            refuse(op, "it writes along the last axis of a cache")
        self.written[op.result] = pool.write_rows(self.spread(op.rows), self._starts(op.starts), axis, shape[1:])
        return pool.read(shape[1:], self.written[op.result])

    def _starts(self, value: ir.Value) -> Tensor:
        """The layers share one tensor, and so one list of lines."""
        return self.batched.setdefault(value, self.spread(value))

    def _journal(self, op: ir.OpView, shape: Shape) -> Tensor:
        pool, number = self.written[op.first], get(op, "number")
        like = Tensor.of(pool.value.owner.operands[number - 1])
        return tensors.result(pool, number, like.shape, like.dtype)


def _merged(batched: Tensor, axis: int) -> Tensor:
    """Makes the states the outer part of another axis."""
    (states, *shape), order = batched.shape, range(1, len(batched.shape))
    moved = tensors.transpose(batched, (*order[:axis], 0, *order[axis:]))
    return tensors.reshape(moved, (*shape[:axis], states * shape[axis], *shape[axis + 1 :]))


def _read_in_place(value: ir.Value) -> None:
    """Has attention read keys or values where they lie in their pool, however often it takes each."""
    op = ops.origin(value).owner
    sources = ops.gathered(op) if ops.name_of(op) == ops.GENERIC and len(op.operands) == 1 else []
    if sources and all(ops.name_of(each.owner) in ("", "nn.write_lines") for each in sources):
        put(op, ops.RECOMPUTE, True)


_RULES: dict[str, Callable[[Batcher, ir.OpView, Shape], Tensor]] = {
    ops.GENERIC: Batcher._generic,
    "nn.reshape": Batcher._reshape,
    "tensor.extract_slice": Batcher._slice,
    "tensor.pad": Batcher._pad,
    "tensor.concat": Batcher._concat,
    "nn.matmul": Batcher._matmul,
    "nn.softmax": Batcher._rows,
    "nn.norm": Batcher._rows,
    "nn.attention": Batcher._attention,
    "nn.scatter": Batcher._scatter,
    "nn.write_rows": Batcher._write_rows,
    ops.RESULT: Batcher._journal,
}
