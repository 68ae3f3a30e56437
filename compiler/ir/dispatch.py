"""A dispatch: a private function that becomes one kernel.

Once memory is explicit, it has a signature: the memrefs that it reads, then any scratch buffers, then the memrefs that
it writes, and last some integers. One with several anchors computes a run of layers, or a pair of caches.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from texelc.compiler.ir import ops, traits
from texelc.compiler.ir.module import body_of, is_general
from texelc.dialects import mem
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.types import HALF_OVERFLOW, Shape, dtype_of, is_float, shape_of
from texelc.dialects.typical import estimating
from texelc.runtime.sizes.dim import Symbol, is_open, symbols_in, upper
from texelc.runtime.sizes.formulas import dims_in

STRIPE = "texelc.stripe"
"""A dispatch with this attribute takes the scalars `first` and `end`, and computes only those rows."""
TIED = "texelc.tied"
"""This attribute lists the `Tie`s of a dispatch."""
CONSTANTS = "texelc.constants"
"""This attribute lists the arguments that a schedule may pack as it likes."""
SPREAD = 16
"""An input with so many times fewer elements than another counts as spread over it."""
WIDE_OPERANDS = "texelc.wide_operands"
"""A dispatch with this attribute must not round its anchor's operands to half."""
LIMIT = "texelc.limit"
"""A dispatch with this attribute reports any finite element of its result whose magnitude reaches that number."""
FITS_HALF = "texelc.fits_half"
"""The result of a dispatch with this attribute is known to be far from overflowing half."""

_NOT_WORK = ("mem.read", "mem.write", ops.RESULT, "arith.constant", "tensor.empty", "func.return")


@dataclass(frozen=True)
class Stripe:
    axis: int
    """The rows are the indices of this axis of the anchor's result."""
    rows: int
    """One launch computes at most so many."""


@dataclass(frozen=True)
class Tie:
    """A result that is written over an input. Both fields are numbers of arguments."""

    result: int
    input: int


@dataclass(frozen=True)
class Signature:
    """The role of each argument of a dispatch, by its number."""

    inputs: tuple[int, ...]
    scratch: tuple[int, ...]
    results: tuple[int, ...]
    scalars: Mapping[str, int]
    ties: tuple[Tie, ...]

    @property
    def memories(self) -> tuple[int, ...]:
        return self.inputs + self.scratch + self.results


class Dispatch:
    def __init__(self, function: ir.OpView) -> None:
        self.function = function
        body = list(body_of(function).operations)
        self.ops = [op for op in body if ops.name_of(op) not in _NOT_WORK]
        self._anchors = [op for op in self.ops if ops.is_anchor(op)]
        self.anchor: ir.OpView | None = self._anchors[-1] if self._anchors else None
        self.arguments: list[ir.Value] = list(body_of(function).arguments)
        self.reads = {op.output: self.arguments.index(op.memory) for op in body if isinstance(op, mem.ReadOp)}
        """The number of the argument that holds each input tensor."""
        writes = [op for op in body if isinstance(op, mem.WriteOp)]
        self.writes = {op.input: self.arguments.index(op.memory) for op in writes}
        """The number of the argument that receives each result."""
        self.result: ir.Value = (writes or body[-1:])[0].operands[0]
        """The first result."""
        self.computed: ir.Value = self.result if self.anchor is None else self.anchor.result
        """The tensor over which the schedule iterates."""
        self.traits = traits.MAP if self.anchor is None else ops.traits_of(self.anchor)
        if len(self._anchors) > 1 and not self.traits.pairs:
            self.traits = traits.of_layers(self.traits)

    @cached_property
    def layers(self) -> Sequence["Dispatch"]:
        """Lists its part for each anchor, in order. With one anchor or none, that is the dispatch itself."""
        if len(self._anchors) < 2:
            return [self]
        if self.traits.pairs:
            return [Layer(self, anchor, anchor.result) for anchor in self._anchors]
        results = [*(anchor.operands[0] for anchor in self._anchors[1:]), self.result]
        return [Layer(self, anchor, result) for anchor, result in zip(self._anchors, results, strict=True)]

    @property
    def products(self) -> list[ir.OpView]:
        """Lists its anchors that are convolutions or matmuls."""
        return [anchor for anchor in self._anchors if ops.traits_of(anchor).is_product]

    @cached_property
    def norm(self) -> ir.OpView | None:
        """Gives the norm through which a product reads its input, if there is one."""
        norms = (op for op in self.ops if ops.name_of(op) in ("nn.norm", "nn.folded_norm"))
        return next((op for op in norms if not ops.is_anchor(op)), None)

    @cached_property
    def signature(self) -> Signature:
        names = ("first", "end") if self.stripe else ()
        memories = len(self.arguments) - len(names)
        inputs, results = tuple(sorted(self.reads.values())), tuple(self.writes.values())
        return Signature(
            inputs,
            tuple(number for number in range(memories) if number not in inputs + results),
            results,
            {name: number for number, name in enumerate(names, memories)},
            tuple(Tie(**fields) for fields in get(self.function, TIED, ())),
        )

    @cached_property
    def symbols(self) -> list[Symbol]:
        """Lists the symbols of its open sizes. Its kernel takes their values after the arguments of the signature."""
        if not is_general(self.function.operation.parent):
            return []
        with estimating(False):
            found = ops.sizes_in(self.function)
            memories = [each for each in self.arguments if isinstance(each.type, ir.MemRefType)]
            return symbols_in([*found, *dims_in([(shape_of(each), mem.layout_of(each)) for each in memories])])

    @cached_property
    def stripe(self) -> Stripe | None:
        fields = get(self.function, STRIPE)
        return None if fields is None else Stripe(**fields)

    @property
    def output(self) -> ir.Value:
        """The argument that receives the first result."""
        return self.arguments[self.writes[self.result]]

    @property
    def memories(self) -> list[ir.Value]:
        return [self.arguments[number] for number in self.signature.memories]

    @property
    def limit(self) -> float | None:
        """Gives the magnitude that no finite element of the first result may reach: by default, that of half."""
        is_rounded = (dtype_of(self.result), dtype_of(self.output)) == ("float32", "float16")
        return get(self.function, LIMIT, HALF_OVERFLOW if is_rounded and not get(self.function, FITS_HALF) else None)

    @cached_property
    def checks(self) -> list[ir.OpView]:
        """Lists the `nn.check` ops in the bodies of its ops."""
        return [inner for op in self.ops for inner in ops.nested(op) if ops.name_of(inner) == ops.CHECK]

    @property
    def constants(self) -> tuple[int, ...]:
        return get(self.function, CONSTANTS, ())

    def rows_of(self, call: ir.OpView) -> range | None:
        """Returns the rows that one call of a striped dispatch computes, if they are constant."""
        first, end = (ops.scalar_constant(call.operands[self.signature.scalars[name]]) for name in ("first", "end"))
        return range(first, end) if isinstance(first, int) and isinstance(end, int) else None

    @property
    def shape(self) -> Shape:
        """How much of the computed tensor one launch covers."""
        shape = list(shape_of(self.computed))
        if self.stripe:
            shape[self.stripe.axis] = self.stripe.rows
        return tuple(shape)

    @property
    def text(self) -> str:
        """The function without its name and locations: equal texts make equal kernels."""
        text = self.function.operation.get_asm(use_local_scope=True, assume_verified=True).partition("(")[2]
        return re.sub(r"state = \d+", "", text)  # That number only keeps CSE from merging two caches.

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

    @cached_property
    def has_gate(self) -> bool:
        """Tells whether its epilogue joins each even column with the next, so that both must be stored at once."""
        return self.anchor is not None and any(ops.parity(op) is not None for op, _ in self.epilogue)

    @property
    def channel_axis(self) -> int | None:
        """The axis of the anchor's result along which its schedules always store vectors, if there is one."""
        return None if self.traits.channel_axis is None else self.traits.channel_axis % len(self.shape)

    def output_axis(self, axis: int, whole: int = 1) -> int | None:
        """The axis of the result that advances with `axis` of the computed tensor, and is not cropped."""
        axes: dict[ir.Value, int | None] = {self.computed: axis}
        for op, operand in self.epilogue:
            known = axes[operand]
            if known is not None and ops.is_crop(op) and shape_of(op.result)[known] != shape_of(operand)[known]:
                known = None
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

    def moved_from(self, value: ir.Value) -> ir.Value | None:
        """Returns the argument that holds the elements of `value`, in any arrangement."""
        return self.argument_of(ops.origin(value))

    def made_from(self, value: ir.Value) -> set[ir.Value]:
        """Returns `value` and the tensors on which it depends."""
        wanted = {value}
        for op in reversed(self.ops):
            wanted |= set(ops.tensor_inputs(op)) if op.result in wanted else set()
        return wanted

    def is_in_halves(self, value: ir.Value) -> bool:
        """Tells whether `value` is made from tensors that are stored in half.

        Constants do not count, nor do tensors that are spread over far more elements, such as a norm's statistics.
        """
        wanted = self.made_from(value)
        numbers = [number for tensor, number in self.reads.items() if tensor in wanted]
        data = [number for number in numbers if number not in self.constants] or numbers
        sizes = {number: upper(ops.elements(self.arguments[number])) for number in data}
        large = [number for number in data if sizes[number] * SPREAD > max(sizes.values())]
        in_halves = {dtype_of(self.arguments[number]) for number in large} == {"float16"}
        return in_halves and is_float(dtype_of(value)) and WIDE_OPERANDS not in self.function.attributes


class Layer(Dispatch):
    """One anchor of a dispatch that has several, with the ops that lead from it to the next anchor's input."""

    def __init__(self, whole: Dispatch, anchor: ir.OpView, result: ir.Value, tile: Shape | None = None) -> None:
        self.function, self.arguments, self.reads, self.writes = (
            whole.function,
            whole.arguments,
            whole.reads,
            whole.writes,
        )
        self._whole, self._anchors, self._tile, self.stripe = whole, [anchor], tile, None
        self.ops = whole.ops[: whole.ops.index(result.owner) + 1]
        self.anchor, self.computed, self.result, self.traits = anchor, anchor.result, result, ops.traits_of(anchor)

    def tile(self, shape: Shape) -> "Layer":
        """Returns the same layer for a part of its result, as a stripe is a part of a dispatch's."""
        return Layer(self._whole, self._anchors[0], self.result, shape)

    @property
    def shape(self) -> Shape:
        return self._tile or shape_of(self.computed)

    @property
    def output(self) -> ir.Value:
        return self._whole.output

    def is_in_halves(self, value: ir.Value) -> bool:
        """An inner layer may also compute on stale pixels. In half, those could look like an overflow.

        It does so in a stripe, and where its tiles lie along an open axis.
        """
        is_inner = self.result != self._whole.result and not self.traits.pairs
        with estimating(False):
            batch, *rest = shape_of(self.computed)
        overhangs = is_open(*rest) or (is_open(batch) and (len(rest) < 3 or 1 in rest[1:]))
        return super().is_in_halves(value) and not (is_inner and (self._whole.stripe or overhangs))
