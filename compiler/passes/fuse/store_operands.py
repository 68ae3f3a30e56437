"""Has the computed operand of a large product stored first, so that the product can copy it past the registers.

    matmul(pad(x), w)    ->    matmul(pad(x) {texelc.stored}, w)

An operand that is computed as it is read makes a product on a matrix unit take about twice as long, by its estimates.
An input of the model in fp32 would keep its products off the units altogether, so it is copied to half, if
that loses no more than storing their results does.
"""

import math

from texelc.compiler.chains.eligibility import launch_nanoseconds
from texelc.compiler.ir import ops, tensors
from texelc.compiler.ir.diagnostics import node_names, remark
from texelc.compiler.ir.module import body_of, generality_of, is_short_of_memory, main_of, options_of, target_of
from texelc.compiler.ir.tensors import Tensor
from texelc.compiler.kernels.tiles.units import HALVES, unit_gflops, units_of
from texelc.compiler.memory.precision import bound_of
from texelc.dialects import nn
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of, shape_of
from texelc.dialects.typical import assuming, typical
from texelc.runtime.sizes.dim import divides

_BYTES_MOVED = 4
"""A stored half is written once and read once more."""
_MOST_GAIN = 32
"""A weight may magnify the errors of its inputs so much. The least of half are then a few of its last places."""
_COMPUTED_AGAIN = 192
"""Only 2-D convolutions keep a patch. Others compute an element for each tap, in the time of so many filters."""
_LEAST_ROWS = 16
"""With fewer, a product waits for its weights, whatever multiplies them."""


def _cost_of_storing(module: ir.Module, tensor: ir.Value) -> float:
    return launch_nanoseconds(module) + _BYTES_MOVED * typical(ops.elements(tensor)) / target_of(module).bandwidth_gbs


def _gains(module: ir.Module, product: ir.OpView, terms: int, operand: ir.Value) -> bool:
    lost = 2 * typical(ops.elements(product.result) * terms) / unit_gflops(target_of(module))
    if isinstance(product, nn.ConvOp) and len(shape := shape_of(product.weight)) != 5 and math.prod(shape[3:]) > 1:
        lost *= max(1, _COMPUTED_AGAIN / shape[1])
    return lost > _cost_of_storing(module, operand)


def _is_only_stored(value: ir.Value) -> bool:
    """Tells whether a result reaches the next anchors as it is, but for a bias, a ReLU or its arrangement."""

    def passes_on(user: ir.OpView) -> bool:
        is_plain = len(user.results) == 1 and set(ops.body_names(user)) <= {"arith.addf", "arith.maximumf"}
        return ops.is_anchor(user) or (is_plain and _is_only_stored(user.result))

    return all(map(passes_on, ops.users(value)))


def _bears_halves(product: ir.OpView) -> bool:
    """Tells whether the inputs that are too small for half would give results that vanish in half anyway."""
    weight, terms = product.rhs, shape_of(product.lhs)[-1]
    is_matrix = nn.is_constant(weight) and len(shape_of(weight)) == 2
    return is_matrix and bound_of(weight) * math.sqrt(terms) <= _MOST_GAIN and _is_only_stored(product.result)


def _obstacle(module: ir.Module, argument: ir.BlockArgument, product: ir.OpView) -> str | None:
    if any(options_of(module).keeps(node_names(each.location)) for each in ops.users(argument)):
        return "an op that reads it is kept in fp32"
    if not _bears_halves(product):
        return "its result would show the rounding of small inputs"
    if not divides(HALVES, shape_of(argument)[-1]):
        return f"its rows are no multiple of {HALVES} long"
    return "the model is short of memory" if is_short_of_memory(module, 4 * ops.elements(argument)) else None


def _halve_input(module: ir.Module, argument: ir.BlockArgument) -> None:
    uses = [use for use in argument.uses if isinstance(use.owner, nn.MatmulOp) and use.operand_number == 0]
    if not uses or dtype_of(argument) != "float32":
        return
    terms, products = shape_of(argument)[-1], []
    for product in (use.owner for use in uses):
        if obstacle := _obstacle(module, argument, product):
            remark(product, f"its input is not copied to half: {obstacle}")
        else:
            products.append(product)
    lost = 2 * sum(typical(ops.elements(each.result) * terms) for each in products) / target_of(module).gflops
    if typical(ops.elements(argument)) < _LEAST_ROWS * typical(terms) or lost <= _cost_of_storing(module, argument):
        for product in products:
            remark(product, "its input is not copied to half: that would take longer than it saves")
        return
    with ir.InsertionPoint.at_block_begin(body_of(main_of(module))), products[0].location:
        copy = tensors.pointwise(lambda element: element, Tensor.of(argument)).value
    put(copy.owner, ops.STORED, ir.UnitAttr.get())
    for product in products:
        product.operands[0] = copy


def run(module: ir.Module) -> None:
    target = target_of(module)
    if not units_of(target) or not target.has("ptx_async_copy"):
        return
    halves = ("float16", "float32") if options_of(module).precision == "fp16" else ("float16",)
    with assuming(generality_of(module).largest):
        for op in body_of(main_of(module)).operations:
            if (terms := ops.traits_of(op).terms) is None or nn.BYTES in op.attributes:
                continue
            for source in map(ops.origin, list(op.operands)[:2]):
                is_computed = ops.name_of(source.owner) in (ops.GENERIC, "tensor.pad") and dtype_of(source) in halves
                has_room = is_computed and not is_short_of_memory(module, 4 * ops.elements(source))
                if has_room and _gains(module, op, terms(op), source):
                    put(source.owner, ops.STORED, ir.UnitAttr.get())
        for argument in body_of(main_of(module)).arguments if "float32" in halves else ():
            _halve_input(module, argument)
