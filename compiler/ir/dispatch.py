"""A dispatch: a private function that becomes one kernel.

Once memory is explicit its arguments are the inputs, then the output. A dispatch that runs in stripes has the
attribute `texelc.stripe = {axis, rows}` and two more arguments: it computes the indices from `first` up to `end` of
that axis of its anchor's result, at most `rows` of them.
"""

from functools import cached_property

from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import Shape, shape_of

_NOT_WORK = ("mem.read", "mem.write", "arith.constant", "tensor.empty", "func.return")


class Dispatch:
    def __init__(self, function: ir.OpView) -> None:
        self.function = function
        body = list(body_of(function).operations)
        self.ops = [op for op in body if ops.name_of(op) not in _NOT_WORK]
        self.anchor: ir.OpView | None = next((op for op in self.ops if ops.is_anchor(op)), None)
        self.arguments: list[ir.Value] = list(body_of(function).arguments)
        self.reads = {op.output: self.arguments.index(op.memory) for op in body if isinstance(op, mem.ReadOp)}
        """The number of the argument that holds each input tensor."""
        write = next((op for op in body if isinstance(op, mem.WriteOp)), None)
        self.result: ir.Value = (body[-1] if write is None else write).operands[0]
        self.computed: ir.Value = self.result if self.anchor is None else self.anchor.result
        """The tensor over which the schedule iterates."""
        self.kind = "map" if self.anchor is None else ops.name_of(self.anchor).replace(ops.GENERIC, "nn.reduce")[3:]

    @property
    def output(self) -> ir.Value:
        """The argument that it writes."""
        return self.arguments[self.output_number]

    @property
    def output_number(self) -> int:
        return len(self.arguments) - (3 if self.stripe else 1)

    @cached_property
    def stripe(self) -> dict[str, int] | None:
        return get(self.function, "texelc.stripe")

    @property
    def shape(self) -> Shape:
        """How much of the computed tensor one launch covers."""
        shape = list(shape_of(self.computed))
        if self.stripe:
            shape[self.stripe["axis"]] = self.stripe["rows"]
        return tuple(shape)

    @property
    def text(self) -> str:
        """The function without its name and locations: equal texts make equal kernels."""
        return self.function.operation.get_asm(use_local_scope=True, assume_verified=True).partition("(")[2]

    @property
    def has_loops(self) -> bool:
        return any("scf.for" in ops.body_names(op) for op in self.ops)

    @cached_property
    def epilogue(self) -> list[tuple[ir.OpView, ir.Value]]:
        """The ops that depend on the anchor, each with an operand through which it does."""
        chain, inside = [], {self.computed}
        for op in self.ops:
            if (operand := next((value for value in op.operands if value in inside), None)) is not None:
                chain.append((op, operand))
                inside.add(op.result)
        return chain

    @property
    def channel_axis(self) -> int | None:
        """The axis of the anchor's result along which its schedules always store vectors, if there is one."""
        if self.kind in ("conv", "pool"):
            return 1
        return len(self.shape) - 1 if self.kind in ("matmul", "attention") else None

    def output_axis(self, axis: int, whole: int = 1) -> int | None:
        """The axis of the result that advances with `axis` of the computed tensor."""
        axes: dict[ir.Value, int | None] = {self.computed: axis}
        for op, operand in self.epilogue:
            known = axes[operand]
            axes[op.result] = None if known is None else ops.follow_axis(op, operand, op.result, known, whole)
        return axes[self.result]

    def computed_axis(self, output_axis: int | None, whole: int = 1) -> int | None:
        """The inverse of `output_axis`."""
        candidates = (axis for axis in range(len(self.shape)) if self.output_axis(axis, whole) == output_axis)
        return None if output_axis is None else next(candidates, None)

    def sources(self, value: ir.Value, axis: int) -> list[tuple[int, int]]:
        """The arguments that `value` is made from, each with its axis that advances with `axis`."""
        wanted = {value: axis}
        for op in reversed(self.ops):
            if op.result in wanted and (self.channel_axis is None or op != self.anchor):
                for operand in ops.tensor_inputs(op):
                    if (found := ops.follow_axis(op, op.result, operand, wanted[op.result])) is not None:
                        wanted.setdefault(operand, found)
        return [(number, wanted[tensor]) for tensor, number in self.reads.items() if tensor in wanted]

    def is_contiguous(self, value: ir.Value, axis: int) -> bool:
        """Whether neighbours along `axis` of `value` come from neighbours in memory."""
        found = [(self.arguments[number], along) for number, along in self.sources(value, axis)]
        return bool(found) and all(mem.layout_of(arg).fastest_axis(shape_of(arg)) == along for arg, along in found)

    def argument_of(self, value: ir.Value) -> ir.Value | None:
        """The argument that holds exactly `value`."""
        return self.arguments[self.reads[value]] if value in self.reads else None
