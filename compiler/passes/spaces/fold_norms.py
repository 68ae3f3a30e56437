"""Has the products that read a norm take its statistics themselves, from the rows that pass through their tiles.

    call @norm(%x, %g, %b, %y)    ->    call @matmul(%x, g·w, sums(g·w), b·w, %z)
    call @matmul(%y, %w, %z)

The scale goes into the weight, and the shift into a bias. The matrix unit multiplies the rows as they are, and each
result is then corrected by its row's mean and deviation. If the norm is also a residual, as in BERT, one product stores
those two numbers, and the epilogue that adds the residual normalises its own elements with them.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce

from texelc.compiler.builder.values import Val
from texelc.compiler.chains.eligibility import launch_nanoseconds
from texelc.compiler.ir import ops, program, tensors
from texelc.compiler.ir.dataflow import Dataflow
from texelc.compiler.ir.diagnostics import fused_location, remark
from texelc.compiler.ir.dispatch import WIDE_OPERANDS
from texelc.compiler.ir.module import (
    body_of,
    generality_of,
    is_short_of_memory,
    main_of,
    options_of,
    root_of,
    state_of,
    target_of,
)
from texelc.compiler.ir.quantized import number, untransposed
from texelc.compiler.ir.rewriting import erase_unused, has_one_user, operands_of, permutation, same, uncast
from texelc.compiler.ir.tensors import Tensor, cast_constant
from texelc.compiler.kernels.contraction.matvec import FEW_ROWS
from texelc.compiler.kernels.contraction.panels import staged_limit
from texelc.compiler.kernels.tiles.units import HALVES, unit_gflops, units_of
from texelc.compiler.memory.calls import Call
from texelc.compiler.memory.value_ranges import of_constant
from texelc.dialects import mem, nn
from texelc.dialects.attributes import get
from texelc.dialects.bindings import ir
from texelc.dialects.layout import Layout
from texelc.dialects.types import dtype_of, shape_of
from texelc.dialects.typical import assuming, typical
from texelc.runtime.format.target import Target
from texelc.runtime.sizes.dim import is_open

SLOWDOWN = 0.5
"""A product takes longer by this share of its least time, as measured on an H200. So only short ones gain."""
LONGEST_RESIDUAL = 384
"""A norm that is also a residual gains only in rows of up to so many elements."""
LARGEST_WEIGHT = 2.0**14
"""A scaled weight is brought near this by a power of two, so that half holds it with all its bits."""


def _moves_rows(op: ir.OpView | ir.Block) -> bool:
    """Tells whether an op is a reshape or a transpose that leaves each row whole."""
    if ops.name_of(op) == "nn.reshape":
        return shape_of(op.input)[-1:] == shape_of(op.result)[-1:]
    moved = permutation(op.result) if ops.name_of(op) == ops.GENERIC else None
    return moved is not None and moved[1][-1] == len(moved[1]) - 1


def _moved(rows: Tensor, op: ir.OpView) -> Tensor:
    transposed = permutation(op.result)
    return tensors.transpose(rows, transposed[1]) if transposed else tensors.reshape(rows, shape_of(op.result))


def _floats(constant: ir.Value) -> Tensor:
    own = Tensor.of(constant)
    return own if own.dtype == "float32" else cast_constant(own, "float32")


def _by_row(kind: str, matrix: Tensor, vector: ir.Value) -> Tensor:
    return tensors.derive(kind, matrix.shape, matrix, tensors.reshape(_floats(vector), (matrix.shape[0], 1)))


def _column_sums(matrix: Tensor) -> Tensor:
    return tensors.derive("sum", matrix.shape[1:], matrix, axes=(0,))


def _with_row(call: Call, value: ir.Value, name: str) -> tuple[ir.Value, ir.Value] | None:
    """Returns a tensor and a constant with an element for each of its columns, if `value` is this op of them."""
    for rows, row in operands_of(value, name):
        constant = call.constant(uncast(row))
        if constant is None or not isinstance(rows, ir.Value) or shape_of(rows) != shape_of(value):
            continue
        if shape_of(constant)[-1:] == (ops.elements(constant),) == shape_of(value)[-1:]:
            return rows, constant
    return None


@dataclass
class _Norm:
    """A dispatch that gives `norm(source) · scale + shift`, with its rows moved about."""

    call: Call
    source: ir.Value
    scale: ir.Value | None
    shift: ir.Value | None
    moves: list[ir.OpView]

    @staticmethod
    def of(call: Call) -> "_Norm | None":
        norm, value, moves = call.dispatch.anchor, call.dispatch.result, list[ir.OpView]()
        if not isinstance(norm, nn.NormOp) or get(norm, "axis") != len(shape_of(norm.input)) - 1:
            return None
        constants: list[ir.Value | None] = []
        for name in "arith.addf", "arith.mulf":
            value, constant = _with_row(call, value := _before_moves(value, moves), name) or (value, None)
            constants.append(constant)
        if not same(_before_moves(value, moves), norm.result):
            return None
        memory = call.memory(_before_moves(norm.input, moves, may_round=False))
        return None if memory is None else _Norm(call, memory, constants[1], constants[0], moves[::-1])

    def read_by(self, call: Call) -> Tensor:
        """Gives another dispatch the rows before the norm, in the order that they have after it."""
        return reduce(_moved, self.moves, call.read(self.source))


def _before_moves(value: ir.Value, moves: list[ir.OpView], may_round: bool = True) -> ir.Value:
    """Looks back through casts, and through ops that move rows. It adds those to `moves`."""
    while True:
        if _moves_rows(value.owner):
            moves.append(value.owner)
        elif not ops.only_widens(value.owner) and (not may_round or same(uncast(value), value)):
            return value
        value = value.owner.operands[0]


@dataclass
class _Product:
    """A dispatch that multiplies the rows of one tensor by a weight in half."""

    call: Call
    rows: ir.Value
    weight: ir.Value
    moves: list[ir.OpView]

    @staticmethod
    def of(call: Call, memory: ir.Value) -> "_Product | None":
        dispatch, matmul, moves = call.dispatch, call.dispatch.anchor, list[ir.OpView]()
        if not isinstance(matmul, nn.MatmulOp) or len(dispatch.layers) > 1 or get(dispatch.function, WIDE_OPERANDS):
            return None
        rows, weight = _before_moves(matmul.lhs, moves), call.constant(matmul.rhs)
        packed, read = call.memory(matmul.rhs), call.memory(rows)
        if weight is None or packed is None or len(shape_of(weight)) != 2 or not _holds_rows_of_halves(packed):
            return None
        is_only_lhs = all(has_one_user(each) for each in (rows, *(op.result for op in moves)))
        is_plain = is_only_lhs and same(read, memory) and typical(ops.elements(rows)) > FEW_ROWS * shape_of(rows)[-1]
        return _Product(call, rows, weight, moves[::-1]) if is_plain else None

    def nanoseconds(self, target: Target) -> float:
        """Returns the least time that it takes on a matrix unit."""
        flops = 2 * typical(ops.elements(self.rows)) * shape_of(self.weight)[1]
        return max(flops / unit_gflops(target), 2 * ops.elements(self.weight) / target.bandwidth_gbs)

    def shares_weight(self, module: ir.Module) -> bool:
        """Tells whether another op reads its weight, as a tied embedding or another branch does."""
        others = (leaf for leaf in program.leaves_of(root_of(module)) if leaf.operation != module.operation)
        foreign = (op for leaf in others for op in body_of(main_of(leaf)).operations)
        keys = {get(op, "key") for op in foreign if isinstance(op, nn.WeightOp)}
        is_own = all(map(has_one_user, (self.weight, untransposed(self.weight)[0])))
        return not is_own or not keys.isdisjoint(_keys(self.weight))


def _keys(constant: ir.Value) -> list[str]:
    """Returns the weights from which a constant is derived."""
    op = constant.owner
    return [get(op, "key")] if isinstance(op, nn.WeightOp) else [key for each in op.operands for key in _keys(each)]


def _holds_rows_of_halves(memory: ir.Value) -> bool:
    layout, shape = mem.layout_of(memory), shape_of(memory)
    return dtype_of(memory) == "float16" and layout == Layout() and not is_open(shape[-1])


def _residual_in(call: Call, memory: ir.Value) -> ir.Value | None:
    """Returns the tensor that holds `memory` in a product's dispatch, if only its epilogue reads that."""
    dispatch = call.dispatch
    tensor, *others = (each for each in dispatch.reads if same(call.memory(each), memory))
    is_lone_product = dispatch.traits.is_product and len(dispatch.layers) == 1
    return tensor if is_lone_product and not others and tensor not in dispatch.made_from(dispatch.computed) else None


def _fold(norm: _Norm, product: _Product, keeps_statistics: bool) -> ir.Value | None:
    """Returns the memory that gets the statistics of the rows, if the product is to keep them."""
    call, matmul, anchor = product.call, product.call.dispatch.anchor, norm.call.dispatch.anchor
    assert matmul is not None and anchor is not None
    location, user = fused_location([call.op, norm.call.op]), ops.users(matmul.result)[0]
    biased = _with_row(call, user.result, "arith.addf") if has_one_user(matmul.result) and user.results else None
    end, statistics = user.result if biased else matmul.result, None
    with ir.InsertionPoint(call.op), location:
        weight = scaled = _floats(product.weight)
        biases, factor = [tensors.reshape(_floats(biased[1]), weight.shape[1:])] if biased else [], 1.0
        if norm.shift is not None:
            biases.append(_column_sums(_by_row("mul", weight, norm.shift)))
        if norm.scale is not None:
            bound = of_constant(product.weight).magnitude * of_constant(norm.scale).magnitude
            factor = 2.0 ** max(-64, math.frexp(bound / LARGEST_WEIGHT)[1])
            scale = _floats(norm.scale)
            scaled = _by_row("mul", weight, tensors.derive("mul", scale.shape, scale, number(1 / factor, 0)).value)
        sums = _column_sums(_floats(cast_constant(scaled, "float16").value)) if get(anchor, "center") else None
        bias = reduce(partial(tensors.derive, "add", weight.shape[1:]), biases) if biases else None
    with ir.InsertionPoint(matmul), location:
        rows = reduce(_moved, product.moves, norm.read_by(call))
        kept = {name: get(anchor, name) for name in ("epsilon", "center")}
        operands = [rows, sums and call.read_constant(sums)]
        rows = tensors.build("nn.folded_norm", rows.shape, rows.dtype, operands, **kept)
        if keeps_statistics:
            statistics = call.write(tensors.result(rows, 1, (*rows.shape[:-1], 2), rows.dtype))
        result = tensors.build("nn.matmul", shape_of(end), "float32", [rows, call.read_constant(scaled, "float16")])
        if bias is None:
            result = tensors.pointwise(lambda each: each * factor, result, dtype=dtype_of(end))
        else:
            parts = result, call.read_constant(bias)
            result = tensors.pointwise(lambda each, b: each * factor + b, *parts, dtype=dtype_of(end))
    end.replace_all_uses_with(result.value)
    call.commit(location)
    return statistics


def _normalise_in_epilogue(norm: _Norm, call: Call, residual: ir.Value, statistics: ir.Value) -> None:
    location, (*rows, length) = fused_location([call.op, norm.call.op]), shape_of(residual)
    steps: list[tuple[Callable[[Val, Val], Val], Tensor]] = []
    with ir.InsertionPoint(residual.owner), location:
        pairs = tensors.reshape(call.read(statistics), (*rows, 2))
        mean, factor = (tensors.extract(pairs, [*[0] * len(rows), at], (*rows, 1)) for at in range(2))
        steps += [(operator.sub, mean)] * get(norm.call.dispatch.anchor, "center") + [(operator.mul, factor)]
        for function, constant in (operator.mul, norm.scale), (operator.add, norm.shift):
            if constant is not None:
                with ir.InsertionPoint(call.op):
                    row = tensors.reshape(_floats(constant), (length,))
                steps.append((function, call.read_constant(row)))
        result = norm.read_by(call)
        for function, operand in steps:
            result = tensors.pointwise(function, result, operand)
        if dtype_of(residual) != result.dtype:
            result = tensors.pointwise(lambda each: each, result, dtype=dtype_of(residual))
    residual.replace_all_uses_with(result.value)
    call.commit(location)


def _obstacle(module: ir.Module, norm: _Norm, readers: "_Readers") -> str | None:
    target, (*_, length), products = target_of(module), shape_of(norm.source), readers.products
    if readers.has_others:
        return "other ops read it too"
    if not _holds_rows_of_halves(norm.source) or length % HALVES or length > staged_limit(target):
        return f"its input is not stored in fp16, in rows of a multiple of {HALVES} up to {staged_limit(target)}"
    options, is_short = options_of(module), is_short_of_memory(module, 2 * mem.size_of(norm.source))
    if is_short or options.memory_budget is not None or options.weight_budget is not None:
        return "the model is short of memory"
    if state_of(main_of(module)) or any(each.shares_weight(module) for each in products):
        return "a weight would be stored twice, once scaled and once as it is"
    lost = SLOWDOWN * sum(each.nanoseconds(target) for each in products)
    is_slower = lost > launch_nanoseconds(module) or (readers.residuals and length > LONGEST_RESIDUAL)
    return "they would lose more time than it takes" if is_slower else None


@dataclass
class _Readers:
    """The dispatches that read the result of a norm."""

    products: list[_Product]
    residuals: list[tuple[Call, ir.Value]]
    keeper: _Product | None
    """It stores the statistics for the residuals, so it runs before them, and takes the rows in their order."""
    has_others: bool

    @staticmethod
    def of(norm: _Norm, memory: ir.Value, calls: list[Call]) -> "_Readers":
        """`calls` are in the order in which they run."""
        readers = _Readers([], [], None, False)
        for call in calls:
            if norm.source in list(call.op.operands):
                readers.has_others = True
            elif product := _Product.of(call, memory):
                readers.products.append(product)
            elif (keeper := readers._able_keeper()) and (residual := _residual_in(call, memory)) is not None:
                readers.keeper = keeper
                readers.residuals.append((call, residual))
            else:
                readers.has_others = True
        return readers

    def _able_keeper(self) -> _Product | None:
        return next((each for each in self.products if all(ops.name_of(op) == "nn.reshape" for op in each.moves)), None)


def _fold_all(module: ir.Module) -> None:
    flow = Dataflow(module)
    calls = {op: Call(op, flow.dispatch(op)) for op in flow.calls}
    folded: list[tuple[_Norm, _Readers]] = []
    for op, memory in flow.temporaries():
        if (norm := _Norm.of(calls[op])) is None:
            continue
        if not (readers := _Readers.of(norm, memory, [calls[each] for each, _ in flow.readers[memory]])).products:
            continue
        if obstacle := _obstacle(module, norm, readers):
            remark(op, f"not folded into the products that read it: {obstacle}")
        else:
            folded.append((norm, readers))
    for norm, readers in folded:
        for product in readers.products:
            if (statistics := _fold(norm, product, product is readers.keeper)) is not None:
                for call, residual in readers.residuals:
                    _normalise_in_epilogue(norm, call, residual, statistics)
        norm.call.op.erase()
        norm.call.dispatch.function.erase()
    erase_unused(body_of(flow.main))


def run(module: ir.Module) -> None:
    target = target_of(module)
    if units_of(target) and target.has("ptx_async_copy"):
        with assuming(generality_of(module).largest):
            _fold_all(module)
