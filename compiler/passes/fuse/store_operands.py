"""Has the computed operand of a large product stored first, so that the product can copy it past the registers.

    matmul(pad(x), w)    ->    matmul(pad(x) {texelc.stored}, w)

An operand that is computed as it is read makes a product on a matrix unit take about twice as long, by its estimates.
"""

from texelc.compiler.chains.eligibility import launch_nanoseconds
from texelc.compiler.ir import ops
from texelc.compiler.ir.module import body_of, generality_of, is_short_of_memory, main_of, options_of, target_of
from texelc.compiler.kernels.tiles.units import units_of
from texelc.dialects import nn
from texelc.dialects.attributes import put
from texelc.dialects.bindings import ir
from texelc.dialects.types import dtype_of
from texelc.dialects.typical import assuming, typical

_BYTES_MOVED = 4
"""A stored half is written once and read once more."""


def _gains(module: ir.Module, product: ir.OpView, terms: int, operand: ir.Value) -> bool:
    target = target_of(module)
    lost = 2 * typical(ops.elements(product.result) * terms) / (target.gflops * units_of(target)[0].speedup)
    return lost > launch_nanoseconds(module) + _BYTES_MOVED * typical(ops.elements(operand)) / target.bandwidth_gbs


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
